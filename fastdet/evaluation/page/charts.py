"""Curves as the points of SVG polylines, in percent from the top left, with a bounded number of points."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastdet.evaluation.voc import Curve

_THRESHOLDS = np.linspace(0, 1, 201)


class Line(NamedTuple):
    points: str
    x: float  # of the threshold
    y: float


def precision_against_recall(curve: Curve, threshold: float, steps: int = 200) -> Line:
    """The first and last detection of each step of recall, between which precision mostly falls."""
    marked = int((curve.scores > threshold).sum()) - 1
    if not len(curve.scores):
        return Line("", 0, 100)
    firsts = np.unique((curve.recall * steps).astype(int), return_index=True)[1]
    rows = np.unique([*firsts, *(firsts[1:] - 1), max(marked, 0), len(curve.scores) - 1])
    at = curve.at(threshold)
    points = _points([0, *curve.recall[rows]], [curve.precision[0], *curve.precision[rows]])
    return Line(points, round(100 * at.recall, 1), round(100 - 100 * at.precision, 1))


def threshold_chart(curve: Curve) -> dict[str, str]:
    """Precision, recall and F1 against the threshold, over the range of the scores."""
    if not len(curve.scores):
        return {}
    low, high = curve.scores[-1], curve.scores[0]
    thresholds = np.nextafter([low, *_THRESHOLDS[(low < _THRESHOLDS) & (high > _THRESHOLDS)], high], -np.inf)
    columns = zip(*map(curve.at, thresholds), strict=True)
    return {name: _points(thresholds, own) for name, own in zip(("precision", "recall", "f1"), columns, strict=True)}


def _points(xs: ArrayLike, ys: ArrayLike) -> str:
    pairs = np.column_stack([100 * np.asarray(xs).clip(0, 1), 100 - 100 * np.asarray(ys)]).round(1).tolist()
    return " ".join(f"{x:g},{y:g}" for x, y in pairs)
