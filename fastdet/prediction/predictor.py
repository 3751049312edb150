"""A saved detector, ready for images of any size."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from fastdet.errors import FastdetError, option_name
from fastdet.framing import SizeLike
from fastdet.prediction.merging import Merging
from fastdet.prediction.onnx_engine import OnnxEngine
from fastdet.prediction.onnx_format import is_onnx
from fastdet.prediction.pipeline import detect_frames
from fastdet.prediction.prediction import Prediction
from fastdet.prediction.selection import Selection, labels_of
from fastdet.prediction.sources import ErrorHandler, Frame, Source, frames_of, is_one_image, raise_error
from fastdet.prediction.torch_engine import TorchEngine


class Predictor:
    """Detects objects in files, folders, videos, arrays and tensors. `fastdet.load` makes one from a run.

    Args:
        model: a detector, wrapped or not, which is copied, or the path of a run folder, a model file or an
            exported ONNX file. The options of the export are then the defaults.
        min_score: only detections that score above it are returned. Default: the model's, from its validation.
        iou_threshold: the overlap above which NMS drops the weaker of two boxes of a class. Default: the model's.
        max_detections: the most boxes for one image. Default: the model's cap, which with tiles is for each tile.
        classes: the names of the only classes to detect. Labels stay positions among all the model's `classes`.
        class_agnostic: NMS drops the weaker of two overlapping boxes whatever their classes. Default: False.
        tile: the size of a tile in the image's pixels, as 512 or "640x384", or 0 for none. Default: the model's.
        tile_overlap: the least share of a tile's side that its neighbour shows too. Default: the model's.
        device: "auto" takes the GPU if there is one.
        precision: "float32", "bfloat16" or "float16"; "auto" takes a half where the hardware has one.
            A half shifts scores slightly.
        batch_size: images or tiles per step. Default: 8 on a CPU, 16 on a GPU, and 64 on one with 16 GB or more.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        *,
        min_score: float | None = None,
        iou_threshold: float | None = None,
        max_detections: int | None = None,
        classes: str | Iterable[str] | None = None,
        class_agnostic: bool | None = None,
        tile: SizeLike | None = None,
        tile_overlap: float | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise FastdetError(f"{option_name('batch_size')} must be at least 1, got {batch_size}")
        options = device, precision, batch_size
        self._engine = engine = OnnxEngine(model, *options) if is_onnx(model) else TorchEngine(model, *options)
        self.device, self.dtype, self.batch_size = engine.device, engine.dtype, engine.batch_size
        self.classes, self.pixel_format = engine.classes, engine.pixel_format
        self.framing = engine.framing.with_tiles(tile, tile_overlap)
        defaults = engine.defaults
        self.model_min_score = defaults.min_score  # whatever `min_score` is; `evaluate` scores at it
        self.min_score = defaults.min_score if min_score is None else min_score
        self.iou_threshold = defaults.iou_threshold if iou_threshold is None else iou_threshold
        self.max_detections = defaults.max_detections if max_detections is None else max_detections
        self.caps_each_tile = self.framing.tile is not None and max_detections is None
        self.class_agnostic = defaults.class_agnostic if class_agnostic is None else class_agnostic
        self._labels = defaults.labels if classes is None else labels_of(classes, self.classes)
        self._selection()

    def __call__(self, source: Source | Iterable[Source]) -> Any:
        """A `Prediction` for one image; a list of them for a list, a batch, a folder or a file of many frames.

        Arrays are `[H,W,3]` and tensors `[3,H,W]`, in RGB: uint8, uint16, or float in 0..1.
        """
        predictions = list(self.stream(source))
        return predictions[0] if is_one_image(source) else predictions

    def stream(self, source: Source | Iterable[Source], on_error: ErrorHandler = raise_error) -> Iterator[Prediction]:
        """Predictions in order, in constant memory. With `on_error`, an unreadable file goes to it and is skipped."""
        with closing(self.stream_with_frames(source, on_error)) as results:
            yield from (prediction for _, prediction in results)

    def stream_with_frames(
        self, source: Source | Iterable[Source], on_error: ErrorHandler = raise_error
    ) -> Generator[tuple[Frame, Prediction]]:
        """As `stream`, with each prediction's frame, whose `read()` gives the RGB pixels to draw on."""
        selection = self._selection()
        results = detect_frames(
            frames_of(source, self.pixel_format, on_error),
            partial(self._engine.detect, selection=selection),
            framing=self.framing,
            merging=Merging(self.iou_threshold, self.class_agnostic),
            batch_size=self.batch_size,
            device=self.device,
            on_error=on_error,
        )
        # Early Python 3.12 keeps a closed generator's locals, and with them the decoding threads.
        with closing(results):
            for frame, size, found, best_score, most_in_a_tile in results:
                if best_score < 0:
                    advice = "" if self.dtype != torch.float16 else f"; give {option_name('precision')} float32"
                    raise FastdetError(f"The model's outputs for {frame.path or 'an image'} are not finite{advice}")
                capped = most_in_a_tile == selection.max_detections
                if not self.caps_each_tile and len(found["scores"]) >= self.max_detections:
                    capped, found = True, {name: own[: self.max_detections].clone() for name, own in found.items()}
                names = [self.classes[label] for label in found["labels"].tolist()]
                fields: dict[str, Any] = {**found, "size": size, "path": frame.path, "frame": frame.number}
                yield frame, Prediction(**fields, names=names, capped=capped, best_score=best_score)

    def _selection(self) -> Selection:
        """For one input of the model."""
        own = Selection(self.min_score, self.iou_threshold, self.max_detections, self._labels, self.class_agnostic)
        if self.framing.tile is None:
            return own
        # A tile's best boxes may all be its neighbours' to report, so a small cap must wait for the merging.
        return replace(own, max_detections=max(own.max_detections, self._engine.defaults.max_detections))


def load(path: str | os.PathLike[str], **options: Any) -> Predictor:
    """A `Predictor` for a run folder, a model file, an exported ONNX file or another project's SSD300 checkpoint.

    Example::

        found = fastdet.load("runs/voc", min_score=0.3)("street.jpg")
        print(found.names, found.scores, found.boxes)
    """
    return Predictor(path, **options)
