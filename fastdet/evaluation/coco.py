"""The COCO protocol, computed by hotcoco."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from hotcoco import Params, StreamingEval
from numpy.typing import NDArray

from fastdet.evaluation.inputs import Found, Truths

_USUAL_LIMITS = [1, 10, 100]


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
    params = Params()
    params.max_dets = sorted({*_USUAL_LIMITS, limit})
    # Streamed, because COCOeval keeps the IoU matrices of all images.
    stream = StreamingEval([{"id": label, "name": str(label)} for label in range(num_classes)], params=params)
    ids = itertools.count(1)
    for index, (own, wanted) in enumerate(zip(found, truths, strict=True)):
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
