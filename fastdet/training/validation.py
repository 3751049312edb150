"""Scoring a model on the validation images, which the group's processes share out."""

from typing import NamedTuple

import torch

from fastdet import hardware
from fastdet.data import DetectionDataset, Split
from fastdet.evaluation import score_detections
from fastdet.models import Detector
from fastdet.ops import Detections
from fastdet.prediction import to_pixels
from fastdet.training.batches import BatchLoader, Key
from fastdet.training.distributed import ProcessGroup


class Validation(NamedTuple):
    loss: float
    ap: float
    ap50: float


class Validator:
    def __init__(self, split: Split, input_size: int, batch_size: int, workers: int, group: ProcessGroup) -> None:
        self.split, self._group = split, group
        own: list[Key] = list(range(group.rank, len(split), group.world_size))
        self._keys = [own[start : start + batch_size] for start in range(0, len(own), batch_size)]
        workers = min(workers, len(self._keys))
        self._batches = BatchLoader(DetectionDataset(split, input_size), self._keys, workers, group.device)

    @torch.no_grad()
    def __call__(self, model: Detector, dtype: torch.dtype, localization_weight: float) -> Validation:
        """The same figures in every process. The model keeps its mode."""
        group, was_training = self._group, model.training
        group.broadcast(model.buffers())  # each process's batch norms last saw other images
        model.eval()
        totals = torch.zeros(2, dtype=torch.float64)
        found, weighted_losses = [], []
        for images, boxes, labels in self._batches:
            with hardware.autocast(group.device, dtype):
                outputs = model(images)
            count = model.loss_count(boxes, labels)
            loss = model.loss(outputs, boxes, labels, localization_weight=localization_weight)
            weighted_losses.append(torch.stack([loss * count.clamp(min=1), count.float()]))
            found.append(model.detect(outputs))
        model.train(was_training)
        total_loss, count = group.sum(sum((pair.cpu() for pair in weighted_losses), totals))
        sizes = list(zip(self.split.widths.tolist(), self.split.heights.tolist(), strict=True))
        scores = score_detections(to_pixels(self._gather(found), sizes), self.split)
        return Validation(float(total_loss / count.clamp(min=1)), scores.ap, scores.ap50)

    def _gather(self, found: list[Detections]) -> Detections:
        """Every process's detections, in the split's order: each fills its own rows of zeros, and those are summed."""
        group = self._group
        # A process with no images learns the shapes from the others.
        (most,) = group.max(found[0].scores.shape[1] if found else 0)
        rows = (len(self.split), int(most))
        whole = Detections(
            torch.zeros(*rows, 4),
            torch.zeros(rows),
            *(torch.zeros(shape, dtype=torch.int64) for shape in (rows, rows, rows[:1])),
        )
        for column, *parts in zip(whole, *found, strict=True):
            if parts:
                column[group.rank :: group.world_size] = torch.cat(parts).cpu()
            group.sum(column)
        return whole
