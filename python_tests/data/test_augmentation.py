"""Augmentation, on images whose objects are known by their colour."""

from dataclasses import replace

import numpy as np
import pytest

from fastdet.data import (
    DetectionDataset,
    SSDAugmentation,
    View,
    YoloAugmentation,
    read_dataset,
    read_image,
    resize_image,
)
from fastdet.errors import FastdetError

from .writers import (
    voc_xml,
    write,
    write_image,
)

# In 0..1. Each object fills one colour channel, so they stay apart where they overlap.
OBJECTS = {"0": (0.1, 0.1, 0.4, 0.6), "1": (0.3, 0.5, 0.95, 0.8), "2": (0.7, 0.0, 1.0, 0.3)}
GEOMETRY_ONLY = [
    SSDAugmentation(color_probability=0, channel_shuffle_probability=0),
    YoloAugmentation(exposure=1, saturation=1),
]
BOXES = np.array([[20, 20, 120, 160], [150, 100, 390, 280]], np.float32)


def painted_split(root, name, width, height):
    pixels, objects = np.zeros((height, width, 3), np.uint8), []
    for channel, box in OBJECTS.items():
        x1, y1, x2, y2 = (round(value * side) for value, side in zip(box, (width, height) * 2, strict=True))
        pixels[y1:y2, x1:x2, int(channel)] = 255
        objects.append((channel, (x1, y1, x2, y2)))
    write_image(root / name, pixels, quality=100, subsampling=0)
    write(root / "a.xml", voc_xml(objects, size=(width, height)))
    return read_dataset(root).splits["all"]


def draws(augmentation, count, boxes=BOXES):
    rng = np.random.default_rng(0)
    return [augmentation.draw(400, 300, boxes, rng) for _ in range(count)]


@pytest.mark.parametrize("augmentation", GEOMETRY_ONLY)
@pytest.mark.parametrize(("name", "width", "height"), [("a.png", 200, 120), ("a.png", 90, 150), ("a.jpg", 1003, 797)])
def test_boxes_stay_on_their_objects(tmp_path, augmentation, name, width, height):
    size, checked = 96, 0
    dataset = DetectionDataset(painted_split(tmp_path, name, width, height), size, augmentation)
    for epoch in range(150):
        image, boxes, labels = dataset[epoch, 0]
        for box, label in zip(boxes.numpy() * size, labels.tolist(), strict=True):
            ys, xs = np.nonzero(image[label].numpy() > 140)  # above the padding's grey
            np.testing.assert_allclose(box, (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1), atol=1)
            checked += 1
    assert checked > 250


def test_a_view_by_hand():
    image = np.zeros((10, 20, 3), np.uint8)
    image[2:6, 12:18] = (10, 20, 30)
    boxes = np.array([[0, 0, 12, 10], [12, 2, 18, 6], [8, 0, 16, 10]], np.float32)
    swap_and_add = np.array([[0, 0, 1, 5], [0, 1, 0, 0], [10, 0, 0, 200]], float)
    picture, moved, kept = View((10, -5, 30, 15), mirror=True, color=swap_and_add).render(image, boxes, 20)
    assert kept.tolist() == [False, True, True]
    np.testing.assert_allclose(moved * 20, [[12, 7, 18, 11], [14, 5, 20, 15]], atol=1e-5)
    assert (picture[7:11, 12:18] == (35, 20, 255)).all()
    assert (picture[:, :10] == (123, 117, 104)).all()


def test_a_window_that_misses_the_image_is_blank():
    picture, boxes, _ = View((30, 0, 50, 10)).render(np.zeros((10, 20, 3), np.uint8), BOXES / 50, 8)
    assert (picture == (123, 117, 104)).all()
    assert boxes.shape == (0, 4)


@pytest.mark.parametrize("min_iou", [0.1, 0.5, 0.7])
def test_ssd_crops_meet_their_constraints(min_iou):
    views = draws(SSDAugmentation(zoom_out_probability=0, crop_ious=(min_iou,)), 300)
    crops = [view.window for view in views if view.window != (0, 0, 400, 300)]
    assert 50 < len(crops) < 200
    for left, top, right, bottom in crops:
        width, height = right - left, bottom - top
        assert min(left, top, 400 - right, 300 - bottom, width - 120, height - 90) >= 0
        assert 0.5 <= width / height <= 2
        overlaps = [
            max(min(right, x2) - max(left, x1), 0) * max(min(bottom, y2) - max(top, y1), 0) for x1, y1, x2, y2 in BOXES
        ]
        assert max(overlaps / (width * height + np.array([14_000, 43_200]) - overlaps)) >= min_iou - 1e-6


def test_ssd_zooms_out_and_mirrors_half_the_time():
    views = draws(SSDAugmentation(crop_ious=()), 1000)
    zooms = np.array([(view.window[2] - view.window[0]) / 400 for view in views])
    assert (zooms > 1).mean() == pytest.approx(0.5, abs=0.05)
    assert (zooms.min(), zooms.max()) == pytest.approx((1, 4), abs=0.05)
    assert np.mean([view.mirror for view in views]) == pytest.approx(0.5, abs=0.05)


def test_yolo_scales_and_shifts_by_a_fifth():
    windows = np.array([view.window for view in draws(YoloAugmentation(), 1000)]) / ([400, 300] * 2)
    for values, centre in [(windows[:, 2:] - windows[:, :2], 1), ((windows[:, 2:] + windows[:, :2]) / 2, 0.5)]:
        assert (values.min(), values.max()) == pytest.approx((centre - 0.2, centre + 0.2), abs=0.005)


def hue_degrees(colors):
    red, green, blue = colors.T
    return np.degrees(np.arctan2(np.sqrt(3) * (green - blue), 2 * red - green - blue))


def chroma(colors):
    return np.ptp(colors, axis=1)


STILL = SSDAugmentation(brightness=0, contrast=0, saturation=0, hue=0, channel_shuffle_probability=0)


@pytest.mark.parametrize(
    ("augmentation", "measure", "extremes"),
    [
        (replace(STILL, brightness=32), lambda colors: colors[:, 0], (128, 192)),
        (replace(STILL, contrast=0.5), lambda colors: colors[:, 0], (80, 240)),
        (replace(STILL, saturation=0.5), chroma, (30, 90)),
        (replace(STILL, hue=18), hue_degrees, (-18, 18)),
        (replace(STILL, channel_shuffle_probability=0.5), lambda colors: colors[:, 2], (100, 160)),
        (YoloAugmentation(saturation=1), lambda colors: colors[:, 0], (160 / 1.5, 240)),
        (YoloAugmentation(exposure=1), chroma, (40, 90)),
    ],
)
def test_colour_changes_span_their_range(augmentation, measure, extremes):
    values = measure(np.array([view.color @ (160, 100, 100, 1) for view in draws(augmentation, 1500, BOXES[:0])]))
    assert (values.min(), values.max()) == pytest.approx(extremes, abs=0.02 * (extremes[1] - extremes[0]))


@pytest.mark.parametrize("augmentation", ["ssd", "yolo"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 3)])
def test_extreme_shapes_give_valid_samples(tmp_path, augmentation, shape):
    write_image(tmp_path / "a.png", np.zeros(shape, np.uint8))
    write(tmp_path / "a.xml", voc_xml([("dot", (-1, -1, 1, 1))], size=None))
    dataset = DetectionDataset(read_dataset(tmp_path).splits["all"], 32, augmentation)
    for image, boxes, labels in (dataset[epoch, 0] for epoch in range(40)):
        assert (image.shape, boxes.shape) == ((3, 32, 32), (len(labels), 4))
        assert ((boxes[:, :2] >= 0) & (boxes[:, 2:] > boxes[:, :2]) & (boxes[:, 2:] <= 1)).all()


@pytest.mark.parametrize("period", [7, 90])
def test_training_and_prediction_see_a_large_photo_equally_sharp(tmp_path, period):
    wave = 127.5 + 100 * np.sin(np.arange(1700) * 2 * np.pi / period)
    path = write_image(tmp_path / "a.jpg", np.tile(wave.astype(np.uint8), (1700, 1)), quality=95)
    write(tmp_path / "a.xml", voc_xml([], size=None))
    split, predicted = read_dataset(tmp_path).splits["all"], resize_image(read_image(path), 100)
    unmoved = YoloAugmentation(scale=0, shift=0, exposure=1, saturation=1, mirror_probability=0)
    np.testing.assert_array_equal(DetectionDataset(split, 100)[0][0].permute(1, 2, 0), predicted)
    np.testing.assert_array_equal(DetectionDataset(split, 100, unmoved)[0][0].permute(1, 2, 0), predicted)


@pytest.mark.parametrize(
    "options", [{"mirror_probability": 2}, {"max_zoom_out": 0.5}, {"crop_ious": (0.5, float("nan"))}]
)
def test_impossible_strengths_are_refused(options):
    with pytest.raises(FastdetError, match=next(iter(options))):
        SSDAugmentation(**options)
