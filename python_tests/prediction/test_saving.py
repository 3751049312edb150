import json
import os
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from fastdet.data import read_image
from fastdet.drawing import class_colour
from fastdet.errors import FastdetError
from fastdet.prediction import predict_files, saving, video
from python_tests.colour_detector import GREEN, RED, save, save_coco_split, save_video, scene

IMAGE = scene((1, 2, RED))


def rows(out, name="detections.json"):
    return json.loads((out / name).read_text())


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_pictures_and_json(predictor, tmp_path):
    file, out = save(IMAGE, tmp_path / "in/sub/é.png"), tmp_path / "new/out"
    save(scene(), tmp_path / "in/empty.png")
    (tmp_path / "in/notes.txt").write_text("not an image")
    report = predict_files(predictor, tmp_path / "in", out)

    assert (report.images, report.detections, report.failures, report.capped) == (2, 1, [], {})
    assert names(out) == ["detections.json", "empty.png", "sub/é.png"]
    score, box = pytest.approx(1, abs=1e-3), pytest.approx([40, 40, 80, 60])
    assert rows(out) == [{"image": str(file), "label": "red", "score": score, "box": box}]
    picture = read_image(out / "sub/é.png")
    assert (tuple(picture[59, 60]), tuple(picture[50, 60])) == (class_colour(0), RED)
    assert not read_image(out / "empty.png").any()


def test_no_detections_are_an_empty_list(predictor, tmp_path):
    predict_files(predictor, save(scene(), tmp_path / "a.png"), tmp_path / "out", pictures=False)
    assert (names(tmp_path / "out"), rows(tmp_path / "out")) == (["detections.json"], [])


def test_no_two_outputs_share_a_name_and_no_input_is_done_twice(predictor, tmp_path):
    files = [save(IMAGE, tmp_path / name) for name in ("x/a.png", "y/A.png", "y/a.ppm", "z/a-2.png", "z/a.jpg")]
    assert predict_files(predictor, [*files, tmp_path / "x"], tmp_path / "out").images == 5
    assert names(tmp_path / "out") == ["A-2.png", "a-2-2.png", "a-3.png", "a.jpg", "a.png", "detections.json"]


@pytest.mark.parametrize("out", ["in", "link", "in/../in"])
def test_inputs_are_never_written_over(predictor, tmp_path, out):
    original = save(IMAGE, tmp_path / "in/a.png").read_bytes()
    (tmp_path / "link").symlink_to(tmp_path / "in")
    with pytest.raises(FastdetError, match="is one of the inputs"):
        predict_files(predictor, tmp_path / "in", tmp_path / out, overwrite=True)
    assert (names(tmp_path / "in"), (tmp_path / "in/a.png").read_bytes()) == (["a.png"], original)


def test_other_files_are_replaced_only_when_asked(predictor, tmp_path):
    file, other = save(IMAGE, tmp_path / "a.png"), save(scene(), tmp_path / "out/a.png")
    with pytest.raises(FastdetError, match="--overwrite"):
        predict_files(predictor, file, tmp_path / "out")
    assert not read_image(other).any()
    predict_files(predictor, file, tmp_path / "out", overwrite=True)
    assert read_image(other).any()


def test_earlier_results_inside_the_input_folder_are_no_inputs(predictor, tmp_path):
    save(IMAGE, tmp_path / "a.png")
    assert [predict_files(predictor, tmp_path, tmp_path / "out", overwrite=True).images for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(("path", "message"), [("missing.jpg", "no such file"), (".", "holds no images")])
def test_nothing_to_do_is_an_error_that_makes_no_folder(predictor, tmp_path, path, message):
    with pytest.raises(FastdetError, match=message):
        predict_files(predictor, tmp_path / path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_interruption_leaves_the_earlier_json_and_no_partial_file(predictor, tmp_path, monkeypatch):
    file, out = save(IMAGE, tmp_path / "a.png"), tmp_path / "out"
    predict_files(predictor, file, out)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(saving, "draw_in_place", interrupt)
    with pytest.raises(KeyboardInterrupt):
        predict_files(predictor, [file, save(IMAGE, tmp_path / "b.png")], out, overwrite=True)
    assert (names(out), len(rows(out))) == (["a.png", "detections.json"], 1)


@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", "mp4v"), (".AVI", "MJPG"), (".mkv", "mp4v")])
def test_a_video_is_drawn_frame_by_frame(predictor, tmp_path, suffix, codec):
    clip = save_video([scene((index % 4, 2, GREEN)) for index in range(7)], tmp_path / f"clip{suffix}", codec)
    assert predict_files(predictor, clip, tmp_path / "out").failures == []
    found = [(row["frame"], round(row["box"][0] / 40), row["label"]) for row in rows(tmp_path / "out")]
    assert found == [(index, index % 4, "green") for index in range(7)]
    assert video.video_facts(tmp_path / "out/clip.mp4") == (7, 12.5)
    last = list(video.read_video(tmp_path / "out/clip.mp4"))[-1]
    assert last[25:38, 85:120].mean() > 50  # the caption, above a cell that was black there


def test_broken_videos_are_reported_and_the_rest_done(predictor, tmp_path):
    noise = np.random.default_rng(0).integers(0, 99, (20, 80, 160, 3), dtype=np.uint8)
    cut = save_video(noise, tmp_path / "cut.avi", "MJPG")
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    (tmp_path / "text.mp4").write_text("not a video")
    save(IMAGE, tmp_path / "a.png")
    first, second = map(str, predict_files(predictor, tmp_path, tmp_path / "out").failures)
    assert "cut.avi: only" in first
    assert "text.mp4: is not a readable video" in second
    assert names(tmp_path / "out") == ["a.png", "cut.mp4", "detections.json"]


def test_names_that_are_not_utf8_work_for_images_and_are_reported_for_videos(predictor, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    image = save(IMAGE, tmp_path / f"{name}.png")
    save_video([IMAGE], tmp_path / "clip.mp4").rename(tmp_path / f"{name}.mp4")
    (failure,) = predict_files(predictor, tmp_path, tmp_path / "out").failures
    assert "must be valid UTF-8" in str(failure)
    assert [row["image"] for row in rows(tmp_path / "out")] == [str(image)]


def test_a_video_that_cannot_be_written_is_an_error(tmp_path):
    with pytest.raises(FastdetError, match=r"Cannot write .*clip\.mp4 as 40000x2"):
        video.write_video(iter([np.zeros((2, 40_000, 3), np.uint8)]), tmp_path / "clip.mp4", 25)
    assert list(tmp_path.iterdir()) == []


def test_coco_results_carry_the_data_sets_ids(predictor, tmp_path):
    folder = save_coco_split(tmp_path / "data/val", 2)
    predict_files(predictor, folder / "1.png", tmp_path / "out", ids_from=tmp_path / "data")
    (row,) = rows(tmp_path / "out", "coco_results.json")
    assert (row["image_id"], row["category_id"], row["bbox"]) == (101, 17, pytest.approx([40, 0, 40, 20]))
    with pytest.raises(FastdetError, match="has no COCO id"):
        predict_files(predictor, save(IMAGE, tmp_path / "1.png"), tmp_path / "other", ids_from=tmp_path / "data")


def test_coco_results_without_a_data_set_carry_names(predictor, tmp_path):
    file = save(IMAGE, tmp_path / "a.png")
    predict_files(predictor, file, tmp_path / "out", coco=True)
    (row,) = rows(tmp_path / "out", "coco_results.json")
    assert (row["image_id"], row["category_id"]) == (str(file), "red")


@pytest.mark.parametrize("kept", [1, 0.93, 0.3])
@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        (".avi", "MJPG"),
        (".mkv", "mp4v"),
        (".webm", "VP80"),
        (".wmv", "WMV2"),
        (".mpg", "mpg2"),
        (".mts", "mpg2"),
        (".ts", "mpg2"),
        (".m2ts", "mpg2"),
        (".mov", "mp4v"),
    ],
)
def test_a_video_is_read_whole_or_reported(predictor, tmp_path, suffix, codec, kept):
    noise = np.random.default_rng(0).integers(0, 99, (40, 48, 64, 3), dtype=np.uint8)
    clip = save_video(noise, tmp_path / f"clip{suffix}", codec, rate=25)
    # An odd length, as a transport stream that ends between two packets is a whole one.
    clip.write_bytes(clip.read_bytes()[: int(clip.stat().st_size * kept) | 1])
    report = predict_files(predictor, clip, tmp_path / "out", pictures=False)
    assert [clip.name in str(failure) for failure in report.failures] == ([] if kept == 1 else [True])
    assert report.images == 0
    assert kept < 1 or report.frames == {clip: 40}


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_every_page_of_a_stack_or_animation_is_done(predictor, tmp_path, name):
    first, *others = (Image.fromarray(scene((column, 1, RED))) for column in range(3))
    first.save(tmp_path / name, save_all=True, append_images=others, lossless=True)
    assert predict_files(predictor, tmp_path / name, tmp_path / "out").frames == {tmp_path / name: 3}
    assert [(row["frame"], round(row["box"][0] / 40)) for row in rows(tmp_path / "out")] == [(0, 0), (1, 1), (2, 2)]
    assert names(tmp_path / "out") == [*(f"{name}.frames/{page}.png" for page in range(3)), "detections.json"]


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_cut_stack_is_reported_and_a_tiffs_preview_is_no_page(predictor, tmp_path):
    page, preview = Image.fromarray(IMAGE), Image.fromarray(IMAGE[::4, ::4])
    page.save(tmp_path / "cut.tif", save_all=True, append_images=[page, page])
    (tmp_path / "cut.tif").write_bytes((tmp_path / "cut.tif").read_bytes()[: IMAGE.nbytes * 3 // 2])
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    page.save(tmp_path / "pyramid.tif", save_all=True, append_images=[preview])
    assert predictor(tmp_path / "pyramid.tif").names == ["red"]
    (failure,) = predict_files(predictor, tmp_path, tmp_path / "out").failures
    assert "cut.tif" in str(failure)


def test_a_folders_gif_is_read_and_other_pictures_are_named(predictor, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.GIF")
    Image.fromarray(IMAGE).save(tmp_path / "b.nef", "TIFF")
    (tmp_path / "c.HEIC").write_bytes(b"a phone's photo")
    for name in (others := ["d.svg", "e.h264", "f.nd2"]):
        (tmp_path / name).touch()
    report = predict_files(predictor, tmp_path, tmp_path / "out")
    assert (report.images, report.detections) == (1, 1)
    assert [Path(str(failure).partition(": ")[0]).name for failure in report.failures] == ["b.nef", "c.HEIC", *others]


@pytest.mark.parametrize(("suffix", "codec"), [(".mkv", "mp4v"), (".mpg", "mpg2"), (".mts", "mpg2"), (".mp4", "mp4v")])
def test_a_video_with_a_hole_is_reported(predictor, tmp_path, suffix, codec):
    noise = np.random.default_rng(0).integers(0, 255, (40, 96, 128, 3), dtype=np.uint8)
    clip = save_video(noise, tmp_path / f"clip{suffix}", codec, rate=25)
    content = bytearray(clip.read_bytes())
    fifth = len(content) // 5
    content[fifth : 2 * fifth] = bytes(fifth)
    clip.write_bytes(content)
    (failure,) = predict_files(predictor, clip, tmp_path / "out", pictures=False).failures
    assert clip.name in str(failure)


@pytest.mark.parametrize(
    ("lacking", "tag"), [([], b"avc1"), (["libx264"], b"vp09"), (["libx264", "libvpx-vp9"], b"mp4v")]
)
def test_a_video_has_the_best_codec_at_hand_and_keeps_its_colours_and_rate(tmp_path, monkeypatch, lacking, tag):
    monkeypatch.setattr(av, "codecs_available", av.codecs_available - set(lacking))
    video.write_video(iter([np.full((81, 161, 3), (200, 60, 30), np.uint8)] * 3), tmp_path / "a.mp4", 30000 / 1001)
    assert tag in (tmp_path / "a.mp4").read_bytes()
    assert video.video_facts(tmp_path / "a.mp4") == (3, pytest.approx(30000 / 1001))
    frames = np.array(list(video.read_video(tmp_path / "a.mp4")))
    assert frames.shape == (3, 80, 160, 3)
    assert np.abs(frames - [200, 60, 30]).max() <= 4


@pytest.mark.parametrize("most_pixels", [100, 160 * 80])
def test_pictures_without_captions_and_past_the_memory_budget(predictor, tmp_path, monkeypatch, most_pixels):
    monkeypatch.setattr(saving, "_MOST_PIXELS_PER_THREAD", most_pixels)
    files = [save(IMAGE, tmp_path / f"{number}.png") for number in range(3)]
    predict_files(predictor, files, tmp_path / "out", captions=False)
    for file in files:
        picture = read_image(tmp_path / "out" / file.name)
        assert (tuple(picture[40, 60]), picture[:38].any()) == (class_colour(0), False)
