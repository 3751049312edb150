"""Running a detector in PyTorch."""

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fastdet.errors import FastdetError
from fastdet.hardware import autocast, choose_device, choose_dtype
from fastdet.models import Detector, load_model
from fastdet.models.detector import unwrap
from fastdet.models.tensor_files import check_finite
from fastdet.ops import Detections
from fastdet.prediction.fusion import FusedNetwork, can_fuse
from fastdet.prediction.recording import NotRecordable
from fastdet.prediction.selection import Selection

# A CPU gains little from larger batches. A large GPU needs them, and has room for their gigabytes of activations.
CPU_BATCH, _SMALL_GPU_BATCH, _LARGE_GPU_BATCH = 8, 16, 64
_LARGE_GPU_BYTES = 15 << 30


class TorchEngine:
    """A private copy of a detector, cast, moved and fused for inference."""

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        device: str | torch.device,
        precision: str,
        batch_size: int | None,
    ) -> None:
        self.device = choose_device(device)
        self.dtype = choose_dtype(self.device, precision)
        self.batch_size = batch_size or _default_batch_size(self.device)
        self._model = own_copy(model).eval().float().requires_grad_(False).to(self.device)
        self.classes, self.framing = list(self._model.classes), self._model.framing
        self.pixel_format = self._model.pixel_format
        self.defaults = Selection(self._model.min_score, self._model.iou_threshold, self._model.max_detections)
        self._network = self._prepare_network()

    def detect(self, images: Tensor, selection: Selection) -> tuple[Detections, Tensor]:
        """For uint8 `images [B,3,H,W]`: their detections, and each one's best score."""
        try:
            with torch.inference_mode(), autocast(self.device, self.dtype):
                outputs = self._network(images)
                if selection.labels is None:
                    found = self._model.detect(outputs, **selection.options())
                else:
                    found = selection.detect(*self._model.candidates(outputs))
                if self.device.type == "cpu" and found.counts.all():  # a GPU would have to be waited for
                    return found, found.scores[:, 0]
                return found, selection.best_scores(self._model.candidates(outputs)[1])
        except torch.OutOfMemoryError as error:
            raise FastdetError(f"{self.device} has no room for {len(images)} images; lower the batch size") from error

    def _prepare_network(self) -> Callable[[Tensor], Any]:
        self._cast(nn.Linear)
        if can_fuse(self.device, self.dtype):
            with suppress(NotRecordable), torch.inference_mode(), autocast(self.device, self.dtype):
                blank = torch.zeros(1, *reversed(self.framing.size), 3, dtype=torch.uint8, device=self.device)
                return FusedNetwork(self._model, blank.permute(0, 3, 1, 2), self.batch_size)
        self._cast(nn.Conv2d)  # only now, as batch norm is best folded into exact weights
        return self._model.to(memory_format=torch.channels_last)

    def _cast(self, kind: type[nn.Module]) -> None:
        """Autocast would convert these weights again for every batch."""
        for layer in self._model.modules():
            if isinstance(layer, kind):
                layer.to(self.dtype)


def own_copy(model: nn.Module | str | os.PathLike[str]) -> Detector:
    """The detector in a file or a module, to cast and move at will."""
    if not isinstance(model, nn.Module):
        return load_model(model)
    detector = unwrap(model)
    check_finite(detector.state_dict(), "The model")
    return copy.deepcopy(detector)


def _default_batch_size(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_BATCH
    is_large = torch.cuda.get_device_properties(device).total_memory >= _LARGE_GPU_BYTES
    return _LARGE_GPU_BATCH if is_large else _SMALL_GPU_BATCH
