"""Per-image dicts from any detector or data set, checked and turned into arrays."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastdet.errors import FastdetError

_MOST_AS_FRACTION = 1.5  # unclipped boxes reach past 1
_LEAST_IN_PIXELS = 4.0


class Found(NamedTuple):
    """One image's detections. Boxes are `x, y, w, h`, as both protocols' IoU takes them."""

    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    scores: NDArray[np.float64]

    def take(self, rows: NDArray[np.bool_]) -> "Found":
        return Found._make(column[rows] for column in self)


class Truths(NamedTuple):
    """One image's objects. `ignore` marks the difficult ones and the crowds."""

    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    ignore: NDArray[np.bool_]
    crowd: NDArray[np.bool_]
    area: NDArray[np.float64]

    def take(self, rows: NDArray[np.bool_]) -> "Truths":
        return Truths._make(column[rows] for column in self)


def as_found(fields: Mapping[str, Any], num_classes: int, where: str) -> Found:
    boxes, labels = _boxes_and_labels(fields, num_classes, where)
    return Found(boxes, labels, _column(fields, "scores", len(boxes), where))


def as_truths(fields: Mapping[str, Any], num_classes: int, where: str) -> Truths:
    boxes, labels = _boxes_and_labels(fields, num_classes, where)

    def optional(default: NDArray[np.float64], *keys: str) -> NDArray[np.float64]:
        given = [key for key in keys if fields.get(key) is not None]
        return _column(fields, given[0], len(boxes), where) if given else default

    crowd = optional(np.zeros(len(boxes)), "crowd", "iscrowd") != 0
    difficult = optional(np.zeros(len(boxes)), "ignore", "difficult") != 0
    return Truths(boxes, labels, difficult | crowd, crowd, optional(boxes[:, 2] * boxes[:, 3], "area"))


def check_units(found: Sequence[Found], truths: Sequence[Truths], *, found_in_pixels: bool) -> None:
    """Refuse boxes in 0..1 beside boxes in pixels, which would score 0 however good they are."""
    reaches = {"detections": _typical_reach(found), "truths": _typical_reach(truths)}
    for (name, own), (other_name, other) in itertools.permutations(reaches.items()):
        if (name == "truths" or not found_in_pixels) and 0 < own <= _MOST_AS_FRACTION and other >= _LEAST_IN_PIXELS:
            raise FastdetError(
                f"The {name}' boxes are in 0..1, but the {other_name}' are in pixels. Multiply x by each image's width "
                "and y by its height; `fastdet.prediction.to_pixels` does that for a model's detections."
            )


def _typical_reach(images: Sequence[Found] | Sequence[Truths]) -> float:
    """The median of how far right or down a box reaches; 0 without any. Padding does not count."""
    boxes = np.concatenate([image.boxes for image in images])
    boxes = boxes[(boxes[:, 2:] > 0).all(axis=1)]
    return float(np.median((boxes[:, :2] + boxes[:, 2:]).max(axis=1))) if len(boxes) else 0.0


def _boxes_and_labels(
    fields: Mapping[str, Any], num_classes: int, where: str
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    corners = _numbers(fields, "boxes", where)
    if corners.size == 0:
        corners = corners.reshape(0, 4)
    if corners.ndim != 2 or corners.shape[1] != 4:
        raise FastdetError(f"{where}['boxes'] has shape {list(corners.shape)}; it must be [N, 4]")
    sides = corners[:, 2:] - corners[:, :2]
    if (sides < 0).any():
        raise FastdetError(f"{where}['boxes'] has an inverted box; boxes must be corners: x1, y1, x2, y2")
    labels = _column(fields, "labels", len(corners), where)
    unknown = labels[(labels < 0) | (labels >= num_classes) | (labels % 1 != 0)]
    if unknown.size:
        raise FastdetError(f"{where}['labels'] holds {unknown[0]:g}; labels must be 0 to {num_classes - 1}")
    return np.hstack([corners[:, :2], sides]), labels.astype(np.int64)


def _column(fields: Mapping[str, Any], key: str, length: int, where: str) -> NDArray[np.float64]:
    values = _numbers(fields, key, where)
    if values.shape != (length,):
        raise FastdetError(f"{where}['{key}'] has shape {list(values.shape)}; it must be [{length}], one per box")
    return values


def _numbers(fields: Mapping[str, Any], key: str, where: str) -> NDArray[np.float64]:
    if key not in fields:
        raise FastdetError(f"{where} has no '{key}'")
    values = fields[key]
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double().numpy()
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise FastdetError(f"{where}['{key}'] is not an array of numbers: {error}") from error
    if not np.isfinite(numbers).all():
        raise FastdetError(f"{where}['{key}'] holds NaN or infinity")
    return numbers
