"""Scoring a model on the validation images, which the group's processes share out."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from fastdet import hardware
from fastdet.data import DetectionDataset, Split
from fastdet.evaluation import score_detections
from fastdet.evaluation.voc import BestF1
from fastdet.models import Detector
from fastdet.ops import Detections
from fastdet.prediction import to_pixels
from fastdet.training.bad_images import BadImages
from fastdet.training.batches import BatchLoader, Key
from fastdet.training.distributed import ProcessGroup
from fastdet.training.interrupts import StopRequest
from fastdet.training.reporter import Reporter


class Validation(NamedTuple):
    loss: float
    ap: float
    ap50: float
    best_f1: BestF1 | None = None


class Validator:
    """For `model` and its later weights. Close it to end its workers."""

    def __init__(
        self, split: Split, model: Detector, batch_size: int, workers: int, group: ProcessGroup, reporter: Reporter
    ) -> None:
        self.split, self._group = split, group
        self.bad_images = BadImages("validation", len(split), group, reporter)
        self._own = range(group.rank, len(split), group.world_size)
        keys: list[list[Key]] = [list(self._own[at : at + batch_size]) for at in range(0, len(self._own), batch_size)]
        dataset = DetectionDataset(split, model.input_size, pixel_format=model.pixel_format)
        self._batches = BatchLoader(dataset, keys, min(workers, len(keys)), group.device)

    def close(self) -> None:
        self._batches.close()

    @torch.no_grad()
    def __call__(
        self, model: Detector, dtype: torch.dtype, localization_weight: float, stop: StopRequest
    ) -> Validation | None:
        """The same figures in every process, or None if a signal came meanwhile. The model keeps its mode."""
        group, was_training = self._group, model.training
        group.broadcast(model.buffers())  # each process's batch norms last saw other images
        model.eval()
        totals = torch.zeros(2, dtype=torch.float64)
        found, weighted_losses = [], []
        self._batches.failures.clear()
        for images, boxes, labels in filter(None, self._batches):
            if stop.signal:
                break
            with hardware.autocast(group.device, dtype):
                outputs = model(images)
            count = model.loss_count(boxes, labels)
            loss = model.loss(outputs, boxes, labels, localization_weight=localization_weight)
            weighted_losses.append(torch.stack([loss * count.clamp(min=1), count.float()]))
            found.append(model.detect(outputs, max_detections=model.max_detections))
        model.train(was_training)
        if any(group.max(stop.signal)):
            return None
        self.bad_images.add(self._batches.failures)
        total_loss, count = group.sum(sum((pair.cpu() for pair in weighted_losses), totals))
        sizes = list(zip(self.split.widths.tolist(), self.split.heights.tolist(), strict=True))
        # As objects: dicts could be in any unit, and an untrained model's boxes can look like fractions.
        everything = [SimpleNamespace(**own) for own in to_pixels(self._gather(found, model.max_detections), sizes)]
        readable = np.setdiff1d(np.arange(len(self.split)), list(self.bad_images.messages))
        predictions: list[Any] = [everything[index] for index in readable]
        scores = score_detections(predictions, self.split.subset(readable))
        return Validation(float(total_loss / count.clamp(min=1)), scores.ap, scores.ap50, scores.curve.best_f1())

    def _gather(self, found: list[Detections], max_detections: int) -> Detections:
        """Every process's detections, in the split's order: each fills its own rows of zeros, and those are summed."""
        rows = (len(self.split), max_detections)
        whole = Detections(
            torch.zeros(*rows, 4),
            torch.zeros(rows),
            *(torch.zeros(shape, dtype=torch.int64) for shape in (rows, rows, rows[:1])),
        )
        own_rows = [index for index in self._own if index not in self._batches.failures]
        for column, *parts in zip(whole, *found, strict=True):
            if parts:
                column[own_rows] = torch.cat(parts).cpu()
            self._group.sum(column)
        return whole
