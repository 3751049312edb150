"""Each detection's nearest object, in little memory however crowded the image."""

import numpy as np
from hotcoco.mask import bbox_iou
from numpy.typing import NDArray

from fastdet.evaluation.inputs import Found, Truths

_PAIRS_AT_ONCE = 1 << 18


def nearest_truths(
    found: Found, truths: Truths, among: NDArray[np.bool_], *, same_class: bool = True
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """For each detection, the truth of its own class or of another that it overlaps most, and that overlap or 0.

    The overlap is the IoU, or against a crowd the share of the detection that lies inside it.
    """
    nearest, overlaps = np.zeros(len(found.boxes), np.intp), np.zeros(len(found.boxes))
    if not len(candidates := np.flatnonzero(among)):
        return nearest, overlaps
    boxes, labels, crowd = truths.boxes[candidates], truths.labels[candidates], truths.crowd[candidates]
    step = max(1, _PAIRS_AT_ONCE // len(candidates))
    for start in range(0, len(found.boxes), step):
        rows = slice(start, start + step)
        table = bbox_iou(found.boxes[rows], boxes, crowd) * ((found.labels[rows, None] == labels) == same_class)
        nearest[rows], overlaps[rows] = candidates[table.argmax(axis=1)], table.max(axis=1)
    return nearest, overlaps


def first_claims(found: Found, nearest: NDArray[np.intp], claiming: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which of the `claiming` detections has the highest score among those with the same nearest truth."""
    claimants = np.flatnonzero(claiming)
    claimants = claimants[np.argsort(-found.scores[claimants], kind="stable")]
    wins = np.zeros(len(claiming), dtype=bool)
    wins[claimants[np.unique(nearest[claimants], return_index=True)[1]]] = True
    return wins
