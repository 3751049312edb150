"""Rendering a window of an image, and its boxes, at the model's size."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastdet.data.images.decoding import Pixels, resize_image

Window = tuple[float, float, float, float]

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

    def render(
        self, image: Pixels, boxes: NDArray[np.float32], size: int
    ) -> tuple[Pixels, NDArray[np.float32], NDArray[np.bool_]]:
        """The `[size, size, 3]` picture, the boxes whose centre it shows, clipped and in 0..1, and which those are."""
        left, top, right, bottom = self.window
        x, y = _Span.of(left, right, image.shape[1], size), _Span.of(top, bottom, image.shape[0], size)
        if min(x.source_length, y.source_length, x.target_length, y.target_length) <= 0:
            return _blank(size), boxes[:0], np.zeros(len(boxes), dtype=bool)

        picture = resize_image(image[y.source, x.source], (x.target_length, y.target_length))
        if self.color is not None:
            picture = np.asarray(cv2.transform(picture, self.color))
        if picture.shape[:2] != (size, size):
            patch, picture = picture, _blank(size)
            picture[y.target, x.target] = patch

        # Boxes follow the whole pixels that were copied, not the window that was asked for.
        scale = np.array([x.target_length / x.source_length, y.target_length / y.source_length] * 2)
        moved = ((boxes - [x.source.start, y.source.start] * 2) * scale + [x.target.start, y.target.start] * 2) / size
        if self.mirror:
            picture = np.asarray(cv2.flip(picture, 1))
            moved[:, ::2] = 1 - moved[:, 2::-2]
        centres = (moved[:, :2] + moved[:, 2:]) / 2
        clipped = moved.clip(0, 1).astype(np.float32)
        kept = ((centres > 0) & (centres < 1) & (clipped[:, 2:] > clipped[:, :2])).all(axis=1)
        return picture, clipped[kept], kept


def _blank(size: int) -> Pixels:
    return np.tile(np.array(MEAN_COLOR * size, dtype=np.uint8), size).reshape(size, size, 3)
