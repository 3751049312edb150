"""A saved detector, ready for images of any size."""

import copy
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from fastdet.errors import FastdetError, option_name
from fastdet.hardware import autocast, choose_device, choose_dtype
from fastdet.models import Detector, load_model
from fastdet.models.detector import unwrap
from fastdet.models.tensor_files import check_finite
from fastdet.ops import Detections
from fastdet.prediction.merging import Merging
from fastdet.prediction.pipeline import detect_frames
from fastdet.prediction.postprocess import detection_options
from fastdet.prediction.prediction import Prediction
from fastdet.prediction.sources import ErrorHandler, Frame, Source, frames_of, is_one_image, raise_error

# A CPU gains little from larger batches. A large GPU needs them, and has room for their gigabytes of activations.
_CPU_BATCH, _SMALL_GPU_BATCH, _LARGE_GPU_BATCH = 8, 16, 64
_LARGE_GPU_BYTES = 15 << 30


class Predictor:
    """Detects objects in files, folders, videos, arrays and tensors. `fastdet.load` makes one from a run.

    Args:
        model: a detector, wrapped or not, which is copied, or the path of a run folder or model file.
        min_score: only detections that score above it are returned. Default: the model's, from its validation.
        iou_threshold: the overlap above which NMS drops the weaker of two boxes of a class.
        max_detections: the most boxes for one image. Default: the model's.
        device: "auto" takes the GPU if there is one.
        precision: "float32", "bfloat16" or "float16"; "auto" takes a half where the hardware has one.
        batch_size: images per step; by default it suits the device.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        *,
        min_score: float | None = None,
        iou_threshold: float = 0.45,
        max_detections: int | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise FastdetError(f"{option_name('batch_size')} must be at least 1, got {batch_size}")
        self.device = choose_device(device)
        self.dtype = choose_dtype(self.device, precision)
        self.batch_size = batch_size or _default_batch_size(self.device)
        own_model = own_copy(model)
        self.model_min_score = own_model.min_score  # whatever `min_score` is; `evaluate` scores at it
        self.min_score = own_model.min_score if min_score is None else min_score
        self.max_detections = own_model.max_detections if max_detections is None else max_detections
        self.iou_threshold = iou_threshold
        self._options()
        self._model = _for_inference(own_model, self.device, self.dtype)
        self.classes, self.pixel_format = list(self._model.classes), self._model.pixel_format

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
        results = detect_frames(
            frames_of(source, self._model.pixel_format, on_error),
            self._detect,
            framing=self._model.framing,
            merging=Merging(self.iou_threshold),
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
                names = [self.classes[label] for label in found["labels"].tolist()]
                fields: dict[str, Any] = {**found, "size": size, "path": frame.path, "frame": frame.number}
                capped = most_in_a_tile == self.max_detections
                yield frame, Prediction(**fields, names=names, capped=capped, best_score=best_score)

    def _options(self) -> dict[str, Any]:
        return detection_options(self.min_score, self.iou_threshold, self.max_detections)

    def _detect(self, images: Tensor) -> tuple[Detections, Tensor]:
        try:
            with torch.inference_mode(), autocast(self.device, self.dtype):
                outputs = self._model(images)
                found = self._model.detect(outputs, **self._options())
                if self.device.type == "cpu" and found.counts.all():  # a GPU would have to be waited for
                    return found, found.scores[:, 0]
                return found, self._model.candidates(outputs)[1].nan_to_num(-1.0).amax(dim=(1, 2))
        except torch.OutOfMemoryError as error:
            raise FastdetError(f"{self.device} has no room for {len(images)} images; lower the batch size") from error


def load(path: str | os.PathLike[str], **options: Any) -> Predictor:
    """A `Predictor` for a run folder, a model file or another project's SSD300 checkpoint, with its options.

    Example:
        found = fastdet.load("runs/voc", min_score=0.3)("street.jpg")
        print(found.names, found.scores, found.boxes)
    """
    return Predictor(path, **options)


def own_copy(model: nn.Module | str | os.PathLike[str]) -> Detector:
    """The detector in a file or a module, to cast and move at will."""
    if not isinstance(model, nn.Module):
        return load_model(model)
    detector = unwrap(model)
    check_finite(detector.state_dict(), "The model")
    return copy.deepcopy(detector)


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
