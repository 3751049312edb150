"""Rendering a window of an image, and its boxes, at the model's size."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastdet.data.images.decoding import Pixels, resize_image
from fastdet.framing import Size, Window

MEAN_COLOR = (123, 117, 104)


class _Span(NamedTuple):
    """Along one axis: the image's pixels that a window shows, and the output pixels that they fill."""

    source: slice
    target: slice

    @classmethod
    def of(cls, start: float, end: float, length: int, size: int) -> "_Span":
        first, last = (min(max(round(edge), 0), length) for edge in (start, end))
        scale = size / (end - start)
        target_start = 0 if start >= 0 else min(round(-start * scale), size)
        target_end = size if end <= length else max(round((length - start) * scale), 0)
        return cls(slice(first, last), slice(target_start, target_end))

    @property
    def source_length(self) -> int:
        return int(self.source.stop - self.source.start)

    @property
    def target_length(self) -> int:
        return int(self.target.stop - self.target.start)


@dataclass(frozen=True, eq=False)
class View:
    """How to show an image: a window in its pixels, which may reach past its edges, a mirror and a 3x4 RGB matrix."""

    window: Window
    mirror: bool = False
    color: NDArray[np.float64] | None = None

    def picture(self, image: Pixels, size: Size) -> Pixels:
        """What the view shows, at this width and height."""
        x, y = self._spans(image, size)
        if _is_empty(x, y):
            return _blank(size)
        picture = resize_image(image[y.source, x.source], (x.target_length, y.target_length))
        if self.color is not None:
            picture = np.asarray(cv2.transform(picture, self.color))
        if picture.shape[1::-1] != size:
            patch, picture = picture, _blank(size)
            picture[y.target, x.target] = patch
        return np.asarray(cv2.flip(picture, 1)) if self.mirror else picture

    def render(
        self, image: Pixels, boxes: NDArray[np.float32], size: int | Size
    ) -> tuple[Pixels, NDArray[np.float32], NDArray[np.bool_]]:
        """The picture, the boxes whose centre it shows, clipped and in 0..1, and which those are."""
        size = size if isinstance(size, tuple) else (size, size)
        picture, (x, y) = self.picture(image, size), self._spans(image, size)
        if _is_empty(x, y):
            return picture, boxes[:0], np.zeros(len(boxes), dtype=bool)
        # Boxes follow the whole pixels that were copied, not the window that was asked for.
        scale = np.array([x.target_length / x.source_length, y.target_length / y.source_length] * 2)
        moved = (boxes - [x.source.start, y.source.start] * 2) * scale + [x.target.start, y.target.start] * 2
        moved /= size * 2
        if self.mirror:
            moved[:, ::2] = 1 - moved[:, 2::-2]
        return picture, *shown_boxes(moved)

    def _spans(self, image: Pixels, size: Size) -> tuple[_Span, _Span]:
        left, top, right, bottom = self.window
        return _Span.of(left, right, image.shape[1], size[0]), _Span.of(top, bottom, image.shape[0], size[1])


def shown_boxes(boxes: NDArray[np.floating]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Of boxes in 0..1 of a window, those whose centre it shows, clipped, and which those are."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    clipped = boxes.clip(0, 1).astype(np.float32)
    kept = ((centres > 0) & (centres < 1) & (clipped[:, 2:] > clipped[:, :2])).all(axis=1)
    return clipped[kept], np.asarray(kept)


def _is_empty(x: _Span, y: _Span) -> bool:
    return min(x.source_length, y.source_length, x.target_length, y.target_length) <= 0


def _blank(size: Size) -> Pixels:
    width, height = size
    return np.tile(np.array(MEAN_COLOR * width, dtype=np.uint8), height).reshape(height, width, 3)
