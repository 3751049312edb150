"""Scoring a model on the validation images, which the group's processes share out."""

from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from fastdet import hardware
from fastdet.data import DetectionDataset, Split
from fastdet.evaluation import score_detections
from fastdet.evaluation.voc import BestF1
from fastdet.models import Detector
from fastdet.prediction.merging import Arrays, Found, Merging, merge, place, unpadded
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
        self.split, self._group, self._framing = split, group, model.framing
        self._merging = Merging(model.iou_threshold)
        self.bad_images = BadImages("validation", len(split), group, reporter)
        self._own = range(group.rank, len(split), group.world_size)
        dataset = DetectionDataset(split, model.framing, pixel_format=model.pixel_format)
        samples: list[Key] = [index for own in self._own for index in range(*dataset.offsets[own : own + 2])]
        keys = [samples[at : at + batch_size] for at in range(0, len(samples), batch_size)]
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
            padded = model.detect(outputs, iou_threshold=model.iou_threshold, max_detections=model.max_detections)
            found += deepcopy(unpadded(padded))  # views would keep every tile's padding
        model.train(was_training)
        if any(group.max(stop.signal)):
            return None
        self.bad_images.add(self._batches.failures)
        total_loss, count = group.sum(sum((pair.cpu() for pair in weighted_losses), totals))
        by_image = self._gather(found)
        # As objects: dicts could be in any unit, and an untrained model's boxes can look like fractions.
        predictions: list[Any] = [SimpleNamespace(**own) for own in by_image.values()]
        scores = score_detections(predictions, self.split.subset(list(by_image)))
        return Validation(float(total_loss / count.clamp(min=1)), scores.ap, scores.ap50, scores.curve.best_f1())

    def _gather(self, found: list[Arrays]) -> dict[int, Found]:
        """From this process's detections by tile, those of all processes by readable image."""
        rows, own = iter(found), {}
        for position in self._own:
            if position not in self._batches.failures:
                size = int(self.split.widths[position]), int(self.split.heights[position])
                parts = [place(next(rows), tile, size) for tile in self._framing.tiles(*size)]
                own[position] = merge(parts, self._merging)
        # Each process fills its own rows of a table of zeros, and the tables are summed.
        counts = torch.zeros(len(self.split), dtype=torch.int64)
        counts[list(own)] = torch.tensor([len(part["scores"]) for part in own.values()], dtype=torch.int64)
        lengths = self._group.sum(counts).tolist()
        table = torch.zeros(sum(lengths), 6)
        by_image = torch.split(table, lengths)
        for position, part in own.items():
            by_image[position].copy_(torch.column_stack([part["boxes"], part["scores"], part["labels"]]))
        self._group.sum(table)
        return {
            position: {"boxes": part[:, :4], "scores": part[:, 4], "labels": part[:, 5].long()}
            for position, part in enumerate(by_image)
            if position not in self.bad_images.messages
        }
