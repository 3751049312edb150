"""A saved detector, ready for images of any size."""

import copy
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastdet.errors import FastdetError
from fastdet.hardware import autocast, choose_device, choose_dtype
from fastdet.models import Detector, load_model
from fastdet.models.detector import unwrap
from fastdet.ops import Detections
from fastdet.prediction.pipeline import detect_frames
from fastdet.prediction.postprocess import detection_options
from fastdet.prediction.sources import ErrorHandler, Frame, Source, frames_of, is_one_image, raise_error

# A CPU gains little from larger batches. A large GPU needs them, and has room for their gigabytes of activations.
_CPU_BATCH, _SMALL_GPU_BATCH, _LARGE_GPU_BATCH = 8, 16, 64
_LARGE_GPU_BYTES = 15 << 30


@dataclass(frozen=True, eq=False)
class Prediction:
    """One image's detections, by falling score, on the CPU."""

    boxes: Tensor  # [N,4], corners in the image's pixels
    scores: Tensor  # [N]
    labels: Tensor  # [N], positions in the predictor's classes
    names: list[str]  # the labels' class names
    size: tuple[int, int]  # the image's width and height
    path: Path | None  # None for an array
    frame: int | None  # in a video, from 0
    capped: bool  # whether `max_detections` was reached, so that objects may be missing


class Predictor:
    """Detects objects in files, folders, videos, arrays and tensors. `fastdet.load` makes one from a run.

    Args:
        model: a detector, wrapped or not, which is copied, or the path of a run folder or model file.
        min_score: only detections that score above it are returned.
        iou_threshold: the overlap above which NMS drops the weaker of two boxes of a class.
        max_detections: the most boxes for one image.
        device: "auto" takes the GPU if there is one.
        precision: "float32", "bfloat16" or "float16"; "auto" takes a half where the hardware has one.
        batch_size: images per step; by default it suits the device.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        *,
        min_score: float = 0.5,
        iou_threshold: float = 0.45,
        max_detections: int = 200,
        device: str | torch.device = "auto",
        precision: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise FastdetError(f"batch_size must be at least 1, got {batch_size}")
        self._options = detection_options(min_score, iou_threshold, max_detections)
        self.device = choose_device(device)
        self.dtype = choose_dtype(self.device, precision)
        self.batch_size = batch_size or _default_batch_size(self.device)
        own_model = copy.deepcopy(unwrap(model)) if isinstance(model, nn.Module) else load_model(model)
        self._model = _for_inference(own_model, self.device, self.dtype)
        self.classes = list(self._model.classes)

    def __call__(self, source: Source | Iterable[Source]) -> Any:
        """A `Prediction` for one image; a list of them for a list, a batch, a folder or a video.

        Arrays are `[H,W,3]` and tensors `[3,H,W]`, in RGB: uint8, or float in 0..1.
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
        results = detect_frames(
            frames_of(source, on_error),
            self._detect,
            input_size=self._model.input_size,
            batch_size=self.batch_size,
            device=self.device,
            on_error=on_error,
        )
        # Early Python 3.12 keeps a closed generator's locals, and with them the decoding threads.
        with closing(results):
            for frame, size, found in results:
                names = [self.classes[label] for label in found["labels"].tolist()]
                capped = len(names) == self._options["max_detections"]
                own = Prediction(**found, names=names, size=size, path=frame.path, frame=frame.number, capped=capped)
                yield frame, own

    def _detect(self, images: Tensor) -> Detections:
        try:
            with torch.inference_mode(), autocast(self.device, self.dtype):
                return self._model.detect(self._model(images), **self._options)
        except torch.OutOfMemoryError as error:
            raise FastdetError(f"{self.device} has no room for {len(images)} images; lower the batch size") from error


def load(path: str | os.PathLike[str], **options: Any) -> Predictor:
    """A `Predictor` for a run folder, a model file or another project's SSD300 checkpoint, with its options.

    Example:
        found = fastdet.load("runs/voc", min_score=0.3)("street.jpg")
        print(found.names, found.scores, found.boxes)
    """
    return Predictor(path, **options)


def _default_batch_size(device: torch.device) -> int:
    if device.type != "cuda":
        return _CPU_BATCH
    is_large = torch.cuda.get_device_properties(device).total_memory >= _LARGE_GPU_BYTES
    return _LARGE_GPU_BATCH if is_large else _SMALL_GPU_BATCH


def _for_inference(model: Detector, device: torch.device, dtype: torch.dtype) -> Detector:
    model.eval().float().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.to(dtype)  # Autocast would convert these weights again for every batch.
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]
