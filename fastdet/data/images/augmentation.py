"""The SSD and YOLO augmentations.

Each recipe only draws a `View` from the boxes: which window of the image to show, whether mirrored, and one matrix
for all its colour changes. Rendering then resamples the uint8 image once and colours the small result.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastdet.data.images.views import View
from fastdet.errors import FastdetError
from fastdet.framing import Window

Boxes = NDArray[np.float32]
ColorMatrix = NDArray[np.float64]

CROP_TRIALS = 50

_IDENTITY = np.eye(3)
_TO_GREY = np.tile([0.299, 0.587, 0.114], (3, 1))
_ALONG_GREY_AXIS = np.full((3, 3), 1 / 3)
_AROUND_GREY_AXIS = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


class Augmentation(ABC):
    """A recipe that draws how one image is shown."""

    @abstractmethod
    def draw(self, width: int, height: int, boxes: Boxes, rng: np.random.Generator) -> View:
        """A random view of an image of this size with these pixel boxes."""

    def _require(self, low: float, high: float, *fields: str) -> None:
        for name in fields:
            values = np.asarray(getattr(self, name), dtype=float)
            if not ((values >= low) & (values <= high)).all():
                raise FastdetError(
                    f"{type(self).__name__}: {name} must lie in {low}..{high}, got {getattr(self, name)}"
                )


@dataclass(frozen=True)
class SSDAugmentation(Augmentation):
    """Colour changes, zoom-out, a crop around the objects and a mirror. The defaults are the paper's."""

    brightness: float = 32.0  #: added, out of 255
    contrast: float = 0.5  #: a factor in 1 ± this
    saturation: float = 0.5  #: a factor in 1 ± this
    hue: float = 18.0  #: degrees
    color_probability: float = 0.5  #: of each of the four above
    channel_shuffle_probability: float = 0.5
    max_zoom_out: float = 4.0
    zoom_out_probability: float = 0.5
    min_crop_side: float = 0.3
    max_crop_aspect: float = 2.0
    crop_ious: tuple[float, ...] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)  #: each as likely as no crop at all
    mirror_probability: float = 0.5

    def __post_init__(self) -> None:
        self._require(0, 255, "brightness")
        self._require(0, 180, "hue")
        self._require(1, 100, "max_zoom_out", "max_crop_aspect")
        self._require(0.01, 1, "min_crop_side")
        self._require(0, 1, "contrast", "saturation", "crop_ious", "color_probability", "channel_shuffle_probability")
        self._require(0, 1, "zoom_out_probability", "mirror_probability")

    def draw(self, width: int, height: int, boxes: Boxes, rng: np.random.Generator) -> View:
        window = self._crop(self._zoom_out(width, height, rng), boxes, rng)
        return View(window, mirror=rng.random() < self.mirror_probability, color=self._color(rng))

    def _zoom_out(self, width: int, height: int, rng: np.random.Generator) -> Window:
        chance, amount, x, y = rng.random(4).tolist()
        margin = amount * (self.max_zoom_out - 1) if chance < self.zoom_out_probability else 0.0
        return (
            -x * margin * width,
            -y * margin * height,
            (1 + (1 - x) * margin) * width,
            (1 + (1 - y) * margin) * height,
        )

    def _crop(self, canvas: Window, boxes: Boxes, rng: np.random.Generator) -> Window:
        """The first of a batch of random crops that holds a box's centre and overlaps that box enough.

        When none does, the threshold is drawn again, as in the paper's code, but a bounded number of times.
        """
        origin, extent = np.array(canvas[:2]), np.subtract(canvas[2:], canvas[:2])
        box_areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        # No crop can overlap a box by more than the box's share of the smallest crop.
        best_ious = box_areas / (self.min_crop_side**2 * extent[0] * extent[1])
        for choice in rng.integers(len(self.crop_ious) + 1, size=8).tolist():
            if choice == len(self.crop_ious):
                break
            min_iou = self.crop_ious[choice]
            targets = boxes[best_ious >= min_iou]
            if len(boxes) and not len(targets):
                continue
            sides, corners = rng.random((2, CROP_TRIALS, 2))
            sides = (self.min_crop_side + sides * (1 - self.min_crop_side)) * extent
            corners = origin + corners * (extent - sides)
            crops = np.concatenate([corners, corners + sides], axis=1)
            fits = (sides <= sides[:, ::-1] * self.max_crop_aspect).all(axis=1)
            if len(targets):
                fits &= _holds_a_box(crops, targets, min_iou)
            if fits.any():
                left, top, right, bottom = crops[fits.argmax()].tolist()
                return left, top, right, bottom
        return canvas

    def _color(self, rng: np.random.Generator) -> ColorMatrix | None:
        chances, amounts = rng.random((2, 4))
        brightness, contrast, saturation, hue = ((2 * amounts - 1) * (chances < self.color_probability)).tolist()
        matrix = _color_matrix(
            brightness * self.brightness, 1 + contrast * self.contrast, 1 + saturation * self.saturation, hue * self.hue
        )
        return matrix[rng.permutation(3)] if rng.random() < self.channel_shuffle_probability else matrix


@dataclass(frozen=True)
class YoloAugmentation(Augmentation):
    """Scaling, shifting, exposure, saturation and a mirror. The defaults are the paper's."""

    scale: float = 0.2  #: each side of the window is 1 ± this of the image's
    shift: float = 0.2  #: share of the image's side
    exposure: float = 1.5  #: a factor up to this, or its inverse
    saturation: float = 1.5  #: likewise
    mirror_probability: float = 0.5

    def __post_init__(self) -> None:
        self._require(0, 0.9, "scale")
        self._require(0, 0.5, "shift")
        self._require(1, 10, "exposure", "saturation")
        self._require(0, 1, "mirror_probability")

    def draw(self, width: int, height: int, boxes: Boxes, rng: np.random.Generator) -> View:
        scale_x, scale_y, shift_x, shift_y, exposure, saturation = rng.uniform(-1, 1, 6).tolist()
        half_width, half_height = width * (1 + scale_x * self.scale) / 2, height * (1 + scale_y * self.scale) / 2
        x, y = width * (0.5 + shift_x * self.shift), height * (0.5 + shift_y * self.shift)
        return View(
            (x - half_width, y - half_height, x + half_width, y + half_height),
            mirror=rng.random() < self.mirror_probability,
            color=_color_matrix(0, self.exposure**exposure, self.saturation**saturation, 0),
        )


def _holds_a_box(crops: NDArray[np.float64], boxes: Boxes, min_iou: float) -> NDArray[np.bool_]:
    left, top, right, bottom = crops.T[:, :, None]
    x1, y1, x2, y2 = boxes.T
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    centred = (left < x) & (x < right) & (top < y) & (y < bottom)
    overlap = (np.minimum(right, x2) - np.maximum(left, x1)) * (np.minimum(bottom, y2) - np.maximum(top, y1))
    union = (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - overlap
    return np.asarray((centred & (overlap >= min_iou * union)).any(axis=1))


def _color_matrix(brightness: float, gain: float, saturation: float, hue_degrees: float) -> ColorMatrix:
    """The 3x4 map of RGB that adds, multiplies, blends with grey and turns about the grey axis, in that order."""
    cosine, sine = math.cos(math.radians(hue_degrees)), math.sin(math.radians(hue_degrees))
    turn = cosine * _IDENTITY + (1 - cosine) * _ALONG_GREY_AXIS + sine * _AROUND_GREY_AXIS
    matrix = np.full((3, 4), gain * brightness)
    matrix[:, :3] = gain * turn @ (saturation * _IDENTITY + (1 - saturation) * _TO_GREY)
    return matrix
