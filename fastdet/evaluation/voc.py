"""The Pascal VOC protocol: precision against recall at IoU 0.5, and the two ways to average it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.evaluation.inputs import Found, Truths
from fastdet.evaluation.overlaps import first_claims, nearest_truths

IOU_THRESHOLD = 0.5


class BestF1(NamedTuple):
    f1: float
    min_score: float


class OperatingPoint(NamedTuple):
    precision: float
    recall: float
    f1: float


class Verdicts(NamedTuple):
    """On each detection of an image."""

    hit: NDArray[np.bool_]
    counted: NDArray[np.bool_]  # not if it is of a difficult object or lies in a crowd
    nearest: NDArray[np.intp]  # the object of its class that it overlaps most
    overlaps: NDArray[np.float64]


@dataclass(frozen=True)
class Curve:
    """Precision and recall as the score threshold falls through `scores`."""

    scores: NDArray[np.float64]
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]

    def all_point_ap(self) -> float:
        """The area under the curve, as in VOC 2010 and later."""
        return float(np.diff(self.recall, prepend=0.0) @ self._best_precision_from_here())

    def eleven_point_ap(self) -> float:
        """The mean precision at recall 0, 0.1, ... 1, as in VOC 2007."""
        # Dividing gives the very floats that recalls such as 3 / 10 are; steps of 0.1 overshoot them.
        first_to_reach = np.searchsorted(self.recall, np.arange(11) / 10)
        return float(np.append(self._best_precision_from_here(), 0.0)[first_to_reach].mean())

    def at(self, threshold: float) -> OperatingPoint:
        """The figures of the detections that score above `threshold`; all 0 if none does."""
        if not (count := len(self.scores) - int(np.searchsorted(self.scores[::-1], threshold, side="right"))):
            return OperatingPoint(0.0, 0.0, 0.0)
        precision, recall = float(self.precision[count - 1]), float(self.recall[count - 1])
        return OperatingPoint(precision, recall, 2 * precision * recall / (precision + recall) if recall else 0.0)

    def best_f1(self) -> BestF1 | None:
        """The highest F1 that any threshold gives, or None if nothing is hit."""
        if not self.recall.any():
            return None
        next_scores = np.append(self.scores[1:], self.scores[-1] / 2)
        f1 = 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, np.finfo(float).tiny)
        best = int(np.where(next_scores < self.scores, f1, 0).argmax())  # no threshold parts equal scores
        # Halfway to the next score, so that the last hit survives another device's rounding.
        return BestF1(float(f1[best]), float(self.scores[best] + next_scores[best]) / 2)

    def _best_precision_from_here(self) -> NDArray[np.float64]:
        return np.maximum.accumulate(self.precision[::-1])[::-1]


def voc_curves(
    found: Sequence[Found], truths: Sequence[Truths], objects: NDArray[np.int64]
) -> tuple[dict[int, Curve], Curve]:
    """The curve of each label that has objects, and that of all labels together. `objects` counts them per label."""
    hit, counted = np.hstack([judge(*image)[:2] for image in zip(found, truths, strict=True)])
    hit = hit[counted]
    labels = np.concatenate([image.labels for image in found])[counted]
    scores = np.concatenate([image.scores for image in found])[counted]

    def curve(rows: NDArray[np.intp], wanted: int) -> Curve:
        hits = np.cumsum(hit[rows])
        return Curve(scores[rows], hits / np.arange(1, len(rows) + 1), hits / max(wanted, 1))

    order = np.lexsort((-scores, labels))
    rows_by_label = np.split(order, np.searchsorted(labels[order], np.arange(1, len(objects))))
    curves = {label: curve(rows, objects[label]) for label, rows in enumerate(rows_by_label) if objects[label]}
    return curves, curve(np.argsort(-scores, kind="stable"), int(objects.sum()))


def judge(found: Found, truths: Truths) -> Verdicts:
    nearest, overlaps = nearest_truths(found, truths, ~truths.crowd)
    close = overlaps >= IOU_THRESHOLD
    in_crowd = nearest_truths(found, truths, truths.crowd)[1] >= IOU_THRESHOLD
    on_difficult = close & np.append(truths.ignore, False)[nearest]
    hit = first_claims(found, nearest, close & ~on_difficult)
    return Verdicts(hit, hit | ~(on_difficult | in_crowd), nearest, overlaps)
