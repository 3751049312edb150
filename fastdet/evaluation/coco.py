"""The COCO protocol, computed by hotcoco."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from hotcoco import COCO, COCOeval
from numpy.typing import NDArray

from fastdet.evaluation.inputs import Found, Truths


class _Figure(NamedTuple):
    """Where a figure lies along the axes of COCO's accumulated precision or recall."""

    table: str
    ious: slice = slice(None)  # 0.5, 0.55, ... 0.95
    area: int = 0  # all, small, medium, large
    limit: int = 2  # 1, 10, 100 detections


_FIGURES = {
    "ap": _Figure("precision"),
    "ap50": _Figure("precision", ious=slice(0, 1)),
    "ap75": _Figure("precision", ious=slice(5, 6)),
    "ap_small": _Figure("precision", area=1),
    "ap_medium": _Figure("precision", area=2),
    "ap_large": _Figure("precision", area=3),
    "ar1": _Figure("recall", limit=0),
    "ar10": _Figure("recall", limit=1),
    "ar100": _Figure("recall"),
    "ar_small": _Figure("recall", area=1),
    "ar_medium": _Figure("recall", area=2),
    "ar_large": _Figure("recall", area=3),
}


def coco_figures(found: Sequence[Found], truths: Sequence[Truths], num_classes: int) -> dict[str, NDArray[np.float64]]:
    """The 12 figures in their usual order, each per label, and NaN where a label has no such objects."""
    objects = COCO.from_arrays(
        [{"id": index} for index in range(len(truths))],
        [{"id": label, "name": str(label)} for label in range(num_classes)],
        _image_ids(truths),
        np.concatenate([image.labels for image in truths]),
        np.concatenate([image.boxes for image in truths]),
        area=np.concatenate([image.area for image in truths]),
        # A crowd is the protocol's only kind of object that is neither hit nor miss.
        iscrowd=np.concatenate([image.ignore for image in truths]),
    )
    rows = np.concatenate([np.column_stack([image.boxes, image.scores, image.labels]) for image in found])
    evaluator = COCOeval(objects, objects.load_res(np.column_stack([_image_ids(found), rows])), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    tables = evaluator.eval
    assert tables is not None

    figures = {}
    for name, figure in _FIGURES.items():
        values = tables[figure.table][figure.ious, ..., figure.area, figure.limit].reshape(-1, num_classes).mean(axis=0)
        figures[name] = np.where(values < 0, np.nan, values)
    return figures


def _image_ids(images: Sequence[Found] | Sequence[Truths]) -> NDArray[np.int64]:
    return np.repeat(np.arange(len(images)), [len(image.boxes) for image in images])
