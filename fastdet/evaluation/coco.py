"""The COCO protocol, computed by hotcoco."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from hotcoco import Params, StreamingEval
from numpy.typing import NDArray

from fastdet.evaluation.inputs import Found, Truths
from fastdet.evaluation.overlaps import independent_parts

_USUAL_LIMITS = [1, 10, 100]
_LOWEST_IOU = 0.499  # of the protocol's thresholds, less room for rounding
_MOST_PAIRS = 1 << 20  # of an image that is matched whole


class _Figure(NamedTuple):
    """Where a figure lies along the axes of COCO's accumulated precision or recall."""

    table: str
    ious: slice = slice(None)  # 0.5, 0.55, ... 0.95
    area: int = 0  # all, small, medium, large
    limit: int = -1  # 1, 10, 100 detections, and any higher limit for crowded images


_FIGURES = {
    "ap": _Figure("precision"),
    "ap50": _Figure("precision", ious=slice(0, 1)),
    "ap75": _Figure("precision", ious=slice(5, 6)),
    "ap_small": _Figure("precision", area=1),
    "ap_medium": _Figure("precision", area=2),
    "ap_large": _Figure("precision", area=3),
    "ar1": _Figure("recall", limit=0),
    "ar10": _Figure("recall", limit=1),
    "ar100": _Figure("recall", limit=2),
    "ar_small": _Figure("recall", area=1, limit=2),
    "ar_medium": _Figure("recall", area=2, limit=2),
    "ar_large": _Figure("recall", area=3, limit=2),
}


def detection_limit(truths: Sequence[Truths]) -> int:
    """How many detections of a class count in an image: COCO's 100, unless an image has more such objects."""
    most = max(int(np.bincount(image.labels[~image.ignore], minlength=1).max()) for image in truths)
    return _USUAL_LIMITS[-1] if most <= _USUAL_LIMITS[-1] else 2 * most


def coco_figures(
    found: Sequence[Found], truths: Sequence[Truths], num_classes: int, limit: int
) -> dict[str, NDArray[np.float64]]:
    """The 12 figures in their usual order, each per label, and NaN where a label has no such objects."""
    images = list(zip(found, truths, strict=True))
    if limit == _USUAL_LIMITS[-1] or all(len(own.boxes) * len(wanted.boxes) <= _MOST_PAIRS for own, wanted in images):
        return _figures(images, num_classes, limit)

    # hotcoco compares every pair in an image. Parts that share no match give the same APs as images of their own,
    # provided that the limit was applied before, and that equal scores keep their order.
    images = list(zip(_without_ties(found), truths, strict=True))
    parts = (part for own, wanted in images for part in independent_parts(_best(own, limit), wanted, _LOWEST_IOU))
    precisions = _figures(parts, num_classes, limit)
    usual = _USUAL_LIMITS[-1]
    recalls = _figures(((_best(own, usual), wanted) for own, wanted in images), num_classes, usual)
    return {name: (recalls if figure.table == "recall" else precisions)[name] for name, figure in _FIGURES.items()}


def _without_ties(found: Sequence[Found]) -> list[Found]:
    """With scores that all differ, in the protocol's order."""
    scores = np.concatenate([own.scores for own in found])
    scores[np.argsort(-scores, kind="stable")] = np.linspace(1, 0, len(scores), endpoint=False)
    per_image = np.split(scores, np.cumsum([len(own.scores) for own in found])[:-1])
    return [own._replace(scores=new) for own, new in zip(found, per_image, strict=True)]


def _best(found: Found, limit: int) -> Found:
    """The best `limit` detections of each class."""
    order = np.lexsort((-found.scores, found.labels))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(found.labels[order], found.labels[order])
    return found.take(ranks < limit)


def _figures(images: Iterable[tuple[Found, Truths]], num_classes: int, limit: int) -> dict[str, NDArray[np.float64]]:
    params = Params()
    params.max_dets = sorted({*_USUAL_LIMITS, limit})
    # Streamed, because COCOeval keeps the IoU matrices of all images.
    stream = StreamingEval([{"id": label, "name": str(label)} for label in range(num_classes)], params=params)
    ids = itertools.count(1)
    for index, (own, wanted) in enumerate(images):
        # A crowd is the protocol's only kind of object that is neither hit nor miss.
        columns = (wanted.labels.tolist(), wanted.boxes.tolist(), wanted.area.tolist(), wanted.ignore.tolist())
        objects = [
            {
                "id": next(ids),
                "image_id": index,
                "category_id": label,
                "bbox": box,
                "area": area,
                "iscrowd": int(ignore),
            }
            for label, box, area, ignore in zip(*columns, strict=True)
        ]
        rows = np.column_stack([np.full(len(own.boxes), index), own.boxes, own.scores, own.labels])
        stream.update([{"id": index}], objects, rows)
    evaluator = stream.finalize()
    evaluator.accumulate()
    tables = evaluator.eval
    assert tables is not None

    figures = {}
    for name, figure in _FIGURES.items():
        values = tables[figure.table][figure.ious, ..., figure.area, figure.limit].reshape(-1, num_classes).mean(axis=0)
        figures[name] = np.where(values < 0, np.nan, values)
    return figures
