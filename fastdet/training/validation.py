"""Scoring a model on the validation images, which the team's processes share out."""

from typing import NamedTuple

import torch

from fastdet import hardware
from fastdet.data import DetectionDataset, Split
from fastdet.evaluation import score_detections
from fastdet.models import Detector
from fastdet.ops import Detections
from fastdet.prediction import to_pixels
from fastdet.training.batches import BatchLoader, Key
from fastdet.training.processes import Team


class Validation(NamedTuple):
    loss: float
    ap: float
    ap50: float


class Validator:
    def __init__(self, split: Split, input_size: int, batch_size: int, workers: int, team: Team) -> None:
        self.split, self._team = split, team
        own: list[Key] = list(range(team.rank, len(split), team.size))
        self._keys = [own[start : start + batch_size] for start in range(0, len(own), batch_size)]
        workers = min(workers, len(self._keys))
        self._batches = BatchLoader(DetectionDataset(split, input_size), self._keys, workers, team.device)

    @torch.no_grad()
    def __call__(self, model: Detector, dtype: torch.dtype, localization_weight: float) -> Validation:
        """The same figures in every process. The model keeps its mode."""
        team, was_training = self._team, model.training
        team.copy_from_writer(model.buffers())  # each process's batch norms last saw other images
        model.eval()
        totals = torch.zeros(2, dtype=torch.float64)
        found, weighted_losses = [], []
        for images, boxes, labels in self._batches:
            with hardware.autocast(team.device, dtype):
                outputs = model(images)
            count = model.loss_count(boxes, labels)
            loss = model.loss(outputs, boxes, labels, localization_weight=localization_weight)
            weighted_losses.append(torch.stack([loss * count.clamp(min=1), count.float()]))
            found.append(model.detect(outputs))
        model.train(was_training)
        total_loss, count = team.sum(sum((pair.cpu() for pair in weighted_losses), totals))
        sizes = list(zip(self.split.widths.tolist(), self.split.heights.tolist(), strict=True))
        scores = score_detections(to_pixels(self._gather(found), sizes), self.split)
        return Validation(float(total_loss / count.clamp(min=1)), scores.ap, scores.ap50)

    def _gather(self, found: list[Detections]) -> Detections:
        """Every process's detections, in the split's order: each fills its own rows of zeros, and those are summed."""
        team = self._team
        # A process with no images learns the shapes from the others.
        (most,) = team.highest(found[0].scores.shape[1] if found else 0)
        rows = (len(self.split), int(most))
        whole = Detections(
            torch.zeros(*rows, 4),
            torch.zeros(rows),
            *(torch.zeros(shape, dtype=torch.int64) for shape in (rows, rows, rows[:1])),
        )
        for column, *parts in zip(whole, *found, strict=True):
            if parts:
                column[team.rank :: team.size] = torch.cat(parts).cpu()
            team.sum(column)
        return whole
