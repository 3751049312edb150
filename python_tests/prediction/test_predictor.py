import itertools
import struct
import threading

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fastdet
from fastdet.errors import FastdetError
from fastdet.models import SSD300, save_model
from fastdet.pixel_format import PixelFormat
from fastdet.prediction import Predictor, pipeline
from python_tests.colour_detector import GREEN, RED, colour_detector, save, save_video, scene

IMAGE = scene((1, 2, RED), (3, 0, (0, 204, 0)))


def assert_is_image(found):
    assert (found.names, found.labels.tolist(), found.size) == (["red", "green"], [0, 1], (160, 80))
    torch.testing.assert_close(found.boxes, torch.tensor([[40.0, 40, 80, 60], [120, 0, 160, 20]]), atol=1e-3, rtol=0)
    torch.testing.assert_close(found.scores, torch.tensor([1.0, 0.8]), atol=0.01, rtol=0)


def columns(predictions):
    return [round(float(found.boxes[0, 0]) / 40) for found in predictions]


@pytest.mark.parametrize("precision", ["auto", "float32", "bfloat16"])
def test_a_saved_model_finds_boxes_in_a_files_pixels(tmp_path, precision):
    save_model(colour_detector(), tmp_path / "model.safetensors")
    found = fastdet.load(tmp_path, precision=precision)(save(IMAGE, tmp_path / "ä b.png"))
    assert_is_image(found)
    assert (found.path, found.frame, found.capped) == (tmp_path / "ä b.png", None, False)


@pytest.mark.parametrize(
    "image",
    [
        IMAGE,
        IMAGE / 255,
        IMAGE.astype(np.uint16) * 257,
        np.asfortranarray(IMAGE),
        np.dstack([IMAGE, np.full((80, 160), 255, np.uint8)]),
        torch.tensor(IMAGE),
        torch.tensor(IMAGE).permute(2, 0, 1),
        torch.tensor(IMAGE / 255, dtype=torch.bfloat16, requires_grad=True).permute(2, 0, 1),
        Image.fromarray(IMAGE),
        Image.fromarray(IMAGE).quantize(),
    ],
)
def test_every_form_of_an_image_gives_the_same(predictor, image):
    assert_is_image(predictor(image))


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.DataParallel])
def test_a_wrapped_detector_predicts(wrap):
    assert_is_image(Predictor(wrap(colour_detector()))(IMAGE))


def test_another_network_is_refused():
    with pytest.raises(FastdetError, match="got a Linear"):
        Predictor(torch.nn.Linear(1, 1))


def test_grey_images_have_three_equal_channels(predictor):
    grey = scene((1, 1, (204, 204, 204)))[..., 0]
    for image in (grey, torch.tensor(grey)[None], Image.fromarray(grey)):
        assert predictor(image).scores.tolist() == pytest.approx([0.8, 0.8], abs=1e-3)
    assert predictor(Image.fromarray(grey.astype(np.uint16) * 9)).scores.tolist() == pytest.approx([1, 1], abs=1e-3)


def test_transparency_gives_the_same_in_memory_as_in_a_file(predictor, tmp_path):
    alpha = 255 - scene((2, 3, (204, 204, 204)))[..., 0]
    image = Image.fromarray(np.dstack([scene(), alpha]))
    image.save(tmp_path / "a.png")
    for found in predictor([tmp_path / "a.png", image, np.asarray(image)]):
        assert found.scores.tolist() == pytest.approx([0.8, 0.8], abs=1e-3)


def test_exif_rotation_is_applied(predictor, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(IMAGE)).save(tmp_path / "turned.jpg", exif=exif, quality=100, subsampling=0)
    with Image.open(tmp_path / "turned.jpg") as opened:
        for found in predictor([tmp_path / "turned.jpg", opened]):
            assert (found.size, found.boxes[0].tolist()) == ((160, 80), pytest.approx([40, 40, 80, 60], abs=0.5))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (IMAGE.astype(np.float32), "must lie in 0..1"),
        (np.full((8, 8, 3), np.nan), "must lie in 0..1"),
        (IMAGE.astype(np.int64), "must be uint8"),
        (IMAGE.transpose(2, 0, 1), r"got shape \[3, 80, 160\]"),
        (IMAGE[:0], "got shape"),
        (None, "Cannot predict on NoneType"),
        (b"bytes", "Cannot predict on bytes"),
        ("no such.jpg", "no such.jpg"),
        ("no such.mp4", "no such.mp4"),
    ],
)
def test_bad_images_are_refused(predictor, source, message):
    with pytest.raises(FastdetError, match=message):
        predictor(source)


@pytest.mark.parametrize(
    "option", [{"min_score": 50}, {"iou_threshold": float("nan")}, {"max_detections": 0}, {"batch_size": 0}]
)
def test_bad_options_are_named(option):
    with pytest.raises(FastdetError, match=next(iter(option))):
        Predictor(colour_detector(), **option)


def test_boxes_are_clipped_to_the_image(predictor):
    assert predictor(scene((0, 3, (255, 0, 255)))).boxes.tolist() == [pytest.approx([0, 50, 60, 80], abs=0.01)]


def test_min_score_and_the_cap():
    assert Predictor(colour_detector(), min_score=0.9)(IMAGE).names == ["red"]
    found = Predictor(colour_detector(), max_detections=1)([IMAGE, scene()])
    assert [(own.names, own.capped) for own in found] == [(["red"], True), ([], False)]


def test_batches_lists_and_folders_keep_their_order(predictor, tmp_path):
    wanted = [3, 1, 0, 2, 2, 1, 3]
    images = [scene((column, 0, GREEN)) for column in wanted]
    for index, image in enumerate(images):
        save(image, tmp_path / f"{index}.PNG")
    for source in (images, np.stack(images), torch.tensor(np.stack(images)).permute(0, 3, 1, 2), tmp_path):
        assert columns(predictor(source)) == wanted
    assert predictor([]) == []


def test_a_video_gives_its_frames(predictor, tmp_path):
    found = predictor(save_video([scene((column, 1, RED)) for column in range(4)], tmp_path / "clip.mp4"))
    assert [own.frame for own in found] == columns(found) == [0, 1, 2, 3]
    assert {name for own in found for name in own.names} == {"red"}


def test_an_unreadable_file_goes_to_on_error_and_shifts_no_result(predictor, tmp_path):
    files = [save(scene((column, 0, RED)), tmp_path / f"{column}.png") for column in range(4)]
    files[1].write_bytes(b"")
    errors = []
    found = list(predictor.stream(tmp_path, errors.append))
    assert (columns(found), [own.path.stem for own in found]) == ([0, 2, 3], ["0", "2", "3"])
    assert [str(files[1]) in str(error) for error in errors] == [True]


def test_an_endless_camera_that_reuses_its_buffer_is_streamed(predictor):
    taken = itertools.count()

    def camera():
        buffer = scene()
        for index in taken:
            buffer[:] = scene((index % 4, 0, RED))
            yield buffer

    threads, stream = threading.active_count(), predictor.stream(camera())
    assert columns(itertools.islice(stream, 30)) == [index % 4 for index in range(30)]
    assert next(taken) <= 30 + 4 * predictor.batch_size
    assert torch.is_grad_enabled()
    stream.close()
    assert threading.active_count() <= threads


def test_large_frames_make_smaller_batches(monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_HELD_BYTES", 2 * IMAGE.nbytes)
    taken = itertools.count()
    next(Predictor(colour_detector(), batch_size=64).stream(IMAGE for _ in taken))
    assert next(taken) <= 8


def test_the_users_model_is_left_as_it_was():
    model = colour_detector().train()
    Predictor(model, precision="bfloat16")
    assert model.training
    assert {(weight.dtype, weight.requires_grad) for weight in model.parameters()} == {(torch.float32, True)}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_a_gpu_keeps_results_in_order_over_many_batches(precision):
    wanted = np.random.default_rng(0).integers(0, 4, 500).tolist()
    predictor = Predictor(colour_detector(), device="cuda", precision=precision, batch_size=8)
    assert columns(predictor(scene((column, 0, RED)) for column in wanted)) == wanted
    assert len(Predictor(SSD300(3), device="cuda", precision=precision, min_score=0)(IMAGE).boxes) == 200


def test_a_phones_video_is_turned_upright(predictor, tmp_path):
    content = bytearray(save_video([scene((0, 0, RED))] * 2, tmp_path / "clip.mp4").read_bytes())
    # The track header's matrix, in 16.16 fixed point, as phones write a quarter turn clockwise.
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    (tmp_path / "clip.mp4").write_bytes(content)
    found = predictor(tmp_path / "clip.mp4")[0]
    assert found.size == (80, 160)
    assert found.boxes.round().tolist() == [[60, 0, 80, 40]]


def test_the_models_thresholds_are_the_defaults_and_the_best_score_is_always_known():
    model = colour_detector()
    model.min_score, model.max_detections = 0.9, 1
    found = Predictor(model, precision="float32")([IMAGE, scene((0, 0, (102, 0, 0)))])
    assert [(own.names, own.capped) for own in found] == [(["red"], True), ([], False)]
    assert [own.best_score for own in found] == pytest.approx([1, 0.4], abs=0.01)
    assert_is_image(Predictor(model, min_score=0.5, max_detections=9)(IMAGE))


def test_16_bit_arrays_take_the_models_range_or_else_their_own():
    model, image = colour_detector(), scene((1, 1, (200, 0, 0))).astype(np.uint16) * 10
    assert Predictor(model)(image).best_score == pytest.approx(1, abs=0.01)
    model.pixel_format = PixelFormat((0, 4000))
    assert Predictor(model)(image).best_score == pytest.approx(0.5, abs=0.01)


def test_a_model_that_gives_no_numbers_is_refused():
    model = colour_detector()
    model.head[0].weight.data[0] = torch.nan
    with pytest.raises(FastdetError, match=r"NaN or infinity in head\.0\.weight"):
        Predictor(model)
    model.head[0].weight.data[0] = 1e6
    with pytest.raises(FastdetError, match=r"not finite.*precision float32"):
        Predictor(model, precision="float16")(np.full((64, 64, 3), 255, np.uint8))
