"""Training samples from large images."""

import numpy as np
import pytest

from fastdet.data import DetectionDataset, SSDAugmentation, dataset
from fastdet.framing import Framing
from python_tests.colour_detector import save
from python_tests.data.splits import split_of

TILES = Framing((64, 64), tile=(128, 128))
SMALL, LARGE = [500, 100, 524, 124, 0], [100, 50, 300, 250, 1]
GEOMETRY = SSDAugmentation(color_probability=0, channel_shuffle_probability=0, max_zoom_out=1.5, min_crop_side=0.7)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Each class is painted in the channel of its number."""
    image = np.zeros((300, 700, 3), np.uint8)
    for x1, y1, x2, y2, label in (SMALL, LARGE):
        image[y1:y2, x1:x2, label] = 255
    path = save(image, tmp_path_factory.mktemp("crops") / "photo.png")
    return split_of([(700, 300, [SMALL, LARGE])] * 5, [path] * 5, ("small", "large"))


@pytest.mark.parametrize("framing", [TILES, Framing((96, 64), keep_aspect=True), Framing((128, 48))])
@pytest.mark.parametrize("augmentation", [None, GEOMETRY, lambda image, boxes, labels, rng: (image, boxes, labels)])
def test_boxes_stay_on_their_objects(photos, framing, augmentation):
    samples, seen = DetectionDataset(photos, framing, augmentation, cache_bytes=1 << 30), set()
    for index in range(min(len(samples), 60)):
        picture, boxes, labels = samples[0, index]
        assert picture.shape == (3, *framing.size[::-1])
        for box, label in zip(boxes.numpy() * (framing.size * 2), labels.tolist(), strict=True):
            rows, columns = np.nonzero(picture[label].numpy() > 160)
            np.testing.assert_allclose([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], box, atol=1.5)
            seen.add(label)
    assert seen == {0, 1}


def test_most_crops_show_an_object_and_a_large_one_is_shown_whole(photos):
    samples = DetectionDataset(photos, TILES, GEOMETRY)
    drawn = [samples[0, index][1:] for index in range(len(samples))]
    assert np.mean([len(labels) > 0 for _, labels in drawn]) > 0.7
    whole = [bool(((boxes > 0) & (boxes < 1)).all()) for boxes, labels in drawn if labels.tolist() == [1]]
    assert sum(whole) > 10


@pytest.mark.parametrize("together", [1, 4])
def test_a_pass_decodes_each_image_once_with_room_for_only_two(photos, monkeypatch, together):
    reads, read_image = [], dataset.read_image
    monkeypatch.setattr(dataset, "_MIXED_BYTES", 2 * 700 * 300 * 3)
    monkeypatch.setattr(dataset, "read_image", lambda *arguments: reads.append(1) or read_image(*arguments))
    samples = DetectionDataset(photos, TILES)
    order = samples.shuffled(np.random.default_rng(0), together).tolist()
    assert sorted(order) == list(range(len(samples))) != order
    for index in order:
        samples[index]
    assert len(reads) == 5


def test_a_pass_takes_other_tiles_of_a_large_image_each_time_and_only_some():
    split = split_of([(*size, [SMALL]) for size in [(600, 128), (1024, 1024), (4096, 4096)]])
    samples = DetectionDataset(split, Framing((64, 64), tile=(128, 128), overlap=0))
    assert np.diff(samples.offsets).tolist() == [5 + 2 + 1, 64 + 9 + 1, 1024 + 121 + 16 + 1]
    first, second = (samples.shuffled(np.random.default_rng(seed)).tolist() for seed in range(2))
    assert np.bincount(list(map(samples.image_of, set(first)))).tolist() == [8, 64, 1162 // 8]
    assert len(first) == len(second) == 217
    assert set(first) != set(second)


def test_a_function_cannot_spoil_the_cached_image(photos):
    def erase(image, boxes, labels, rng):
        assert image.any()
        image[:] = 0
        return image, boxes, labels

    samples = DetectionDataset(photos, 32, erase, cache_bytes=1 << 30)
    assert not samples[0][0].any() | samples[0][0].any()
