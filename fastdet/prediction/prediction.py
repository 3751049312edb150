"""What a detector found in one image."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdet.data.images.decoding import Pixels
from fastdet.drawing import draw_in_place, save_picture
from fastdet.errors import FastdetError
from fastdet.pixel_format import DEFAULT_PIXEL_FORMAT
from fastdet.prediction.sources import Frame, Source, frames_of, is_one_image, raise_error


@dataclass(frozen=True, eq=False)
class Prediction:
    """One image's detections, by falling score, on the CPU. It holds no pixels.

    Example::

        found[found.scores > 0.8].save("sure.jpg")
    """

    boxes: Tensor  #: [N,4], corners in the image's pixels
    scores: Tensor  #: [N]
    labels: Tensor  #: [N], positions in the predictor's classes
    names: list[str]  #: the labels' class names
    size: tuple[int, int]  #: the image's width and height
    path: Path | None  #: None for an array
    frame: int | None  #: in a video, an animation or a TIFF stack, from 0
    capped: bool  #: whether `max_detections` was reached, in the image or in a tile, so that objects may be missing
    best_score: float  #: the highest of all, also if it is below `min_score`

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator["Prediction"]:
        return (self[row : row + 1] for row in range(len(self)))

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[Any] | Tensor) -> "Prediction":
        """The same image with the detections at a position, a slice, several positions or a mask."""
        if isinstance(index, str):
            raise TypeError(f"A Prediction is indexed by position or mask; for a field, write prediction.{index}")
        chosen = np.arange(len(self))[index.numpy(force=True) if isinstance(index, Tensor) else index]
        rows = torch.from_numpy(np.array(chosen).reshape(-1))
        names = [self.names[row] for row in rows.tolist()]
        return replace(self, boxes=self.boxes[rows], scores=self.scores[rows], labels=self.labels[rows], names=names)

    def draw(self, image: Source | None = None, *, captions: bool = True) -> Pixels:
        """A new RGB array `[H,W,3]` with the boxes, and with their names and scores where those hide no object.

        An image file is read again. For an array or a frame of a video, give the `image`, in any form that a
        predictor takes.
        """
        picture = self._new_pixels(image)
        if (size := picture.shape[1::-1]) != tuple(self.size):
            raise FastdetError(f"The image is {size[0]}x{size[1]}, but the boxes are for {self.size[0]}x{self.size[1]}")
        return draw_in_place(picture, self.boxes, self.labels, self.names if captions else None, self.scores)

    def save(self, path: str | os.PathLike[str], image: Source | None = None, *, captions: bool = True) -> None:
        """Writes what `draw` gives, in the format that the suffix names, and never over the image itself."""
        for original in (self.path, image):
            is_file = isinstance(original, str | os.PathLike) and os.path.exists(original)
            if is_file and os.path.exists(path) and os.path.samefile(path, original):  # type: ignore[arg-type]
                raise FastdetError(f"{path} is the image itself and would be written over; choose another name")
        save_picture(self.draw(image, captions=captions), Path(path), consume=True)

    def _new_pixels(self, image: Source | None) -> Pixels:
        if image is None:
            if self.path is None or self.frame is not None:
                where = "" if self.path is None else "; `Predictor.stream_with_frames` gives each with its frame"
                raise FastdetError(f"A prediction holds no pixels, so give it the image to draw on{where}")
            image = Frame(self.path)
        if isinstance(image, Frame):
            return image.read() if image.pixels is None else image.pixels.copy()
        if not is_one_image(image):
            raise FastdetError("A prediction is drawn on one image, but this is a batch, a folder or a video")
        return next(frames_of(image, DEFAULT_PIXEL_FORMAT, raise_error)).read()
