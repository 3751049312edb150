"""Each detection's nearest object, in little time and memory however crowded the image."""

import math
from collections.abc import Iterator

import numpy as np
from hotcoco.mask import bbox_iou
from numpy.typing import NDArray

from fastdet.evaluation.inputs import Found, Truths

_GROUP = 256  # detections that are compared with the truths at once


def nearest_truths(
    found: Found, truths: Truths, among: NDArray[np.bool_], *, same_class: bool = True
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """For each detection, the truth of its own class or of another that it overlaps most, and that overlap or 0.

    The overlap is the IoU, or against a crowd the share of the detection that lies inside it.
    """
    nearest, overlaps = np.zeros(len(found.boxes), np.intp), np.zeros(len(found.boxes))
    for rows, columns in _neighbourhoods(found.boxes, truths.boxes, among):
        if len(rows) and len(columns):
            table = bbox_iou(found.boxes[rows], truths.boxes[columns], truths.crowd[columns])
            table = table * ((found.labels[rows, None] == truths.labels[columns]) == same_class)
            nearest[rows], overlaps[rows] = columns[table.argmax(axis=1)], table.max(axis=1)
    return nearest, overlaps


def independent_parts(found: Found, truths: Truths, least_overlap: float) -> Iterator[tuple[Found, Truths]]:
    """An image in small parts, such that no detection overlaps a truth of its class in another part that much."""
    count = len(found.boxes)
    parents = list(range(count + len(truths.boxes)))  # a union-find of the detections and then the truths

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for rows, columns in _neighbourhoods(found.boxes, truths.boxes, np.ones(len(truths.boxes), bool)):
        if len(rows) and len(columns):
            is_close = bbox_iou(found.boxes[rows], truths.boxes[columns], truths.ignore[columns]) >= least_overlap
            row, column = np.nonzero(is_close & (found.labels[rows, None] == truths.labels[columns]))
            for detection, truth in zip(rows[row].tolist(), (count + columns[column]).tolist(), strict=True):
                parents[root(detection)] = root(truth)
    roots = np.array([root(node) for node in range(len(parents))])
    parts = np.searchsorted(np.sort(roots), roots) // _GROUP
    for part in np.unique(parts):
        yield found.take(parts[:count] == part), truths.take(parts[count:] == part)


def _neighbourhoods(
    boxes: NDArray[np.float64], truths: NDArray[np.float64], among: NDArray[np.bool_]
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Groups of boxes that lie together, cut as strips and then across, each with the truths that it touches."""
    if len(boxes) <= _GROUP or not among.any():
        yield np.arange(len(boxes)), np.flatnonzero(among)
        return
    cuts = math.ceil(math.sqrt(len(boxes) / _GROUP))
    starts, ends = truths[:, :2], truths[:, :2] + truths[:, 2:]
    for strip in np.array_split(np.argsort(boxes[:, 0]), cuts):
        for rows in np.array_split(strip[np.argsort(boxes[strip, 1])], min(cuts, len(strip))):
            low, high = boxes[rows, :2].min(axis=0), (boxes[rows, :2] + boxes[rows, 2:]).max(axis=0)
            yield rows, np.flatnonzero(among & ((starts <= high) & (ends >= low)).all(axis=1))


def first_claims(found: Found, nearest: NDArray[np.intp], claiming: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which of the `claiming` detections has the highest score among those with the same nearest truth."""
    claimants = np.flatnonzero(claiming)
    claimants = claimants[np.argsort(-found.scores[claimants], kind="stable")]
    wins = np.zeros(len(claiming), dtype=bool)
    wins[claimants[np.unique(nearest[claimants], return_index=True)[1]]] = True
    return wins
