"""Scoring any detector's outputs under the COCO and Pascal VOC protocols."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fastdet.errors import FastdetError
from fastdet.evaluation.coco import coco_figures, detection_limit
from fastdet.evaluation.inputs import Found, Truths, as_found, as_truths, check_units
from fastdet.evaluation.voc import Curve, voc_curves

if TYPE_CHECKING:
    from fastdet.data import Split
    from fastdet.prediction import Prediction

_FIELDS = ("boxes", "scores", "labels", "ignore", "crowd", "area")


@dataclass(frozen=True)
class ClassScores:
    """One class's figures, in 0..1. `objects` leaves out difficult ones and crowds.

    `precision`, `recall` and `f1` are at IoU 0.5, of the detections above `Scores.threshold`.
    """

    objects: int
    ap: float
    ap50: float
    voc_ap: float
    voc_ap_11point: float
    precision: float
    recall: float
    f1: float
    curve: Curve = field(repr=False)


@dataclass(frozen=True)
class Scores:
    """Figures in 0..1, averaged over the classes that have objects, which are the keys of `per_class`.

    `coco` holds the 12 COCO figures; one is None when there is no object of its size. `coco_limit` is the number
    of detections per image and class that count for AP. `curve` is that of all classes together (VOC protocol),
    and so are `precision`, `recall` and `f1`, which count the detections that score above `threshold`.
    """

    images: int
    coco: dict[str, float | None]
    per_class: dict[str, ClassScores]
    coco_limit: int
    curve: Curve = field(repr=False)
    threshold: float
    precision: float
    recall: float
    f1: float

    @property
    def ap(self) -> float:
        """COCO AP over IoU 0.5 to 0.95."""
        return self.coco["ap"] or 0.0

    @property
    def ap50(self) -> float:
        """COCO AP at IoU 0.5."""
        return self.coco["ap50"] or 0.0

    @property
    def voc_map(self) -> float:
        """Pascal VOC mAP at IoU 0.5, all-point (VOC 2010 and later)."""
        return _mean(row.voc_ap for row in self.per_class.values()) or 0.0

    @property
    def voc_map_11point(self) -> float:
        """Pascal VOC mAP at IoU 0.5, 11-point (VOC 2007)."""
        return _mean(row.voc_ap_11point for row in self.per_class.values()) or 0.0

    def to_dict(self) -> dict[str, Any]:
        """Everything but the curves, ready for JSON."""
        per_class = {
            name: {key: value for key, value in vars(row).items() if key != "curve"}
            for name, row in self.per_class.items()
        }
        voc = {"voc_map": self.voc_map, "voc_map_11point": self.voc_map_11point}
        f1, min_score = self.curve.best_f1() or (0.0, None)
        best = {"best_f1": f1, "best_f1_min_score": min_score}
        return {
            "images": self.images,
            **self.coco,
            "coco_limit": self.coco_limit,
            **voc,
            **best,
            **{name: getattr(self, name) for name in ("threshold", "precision", "recall", "f1")},
            "per_class": per_class,
        }


def score_detections(
    detections: "Sequence[Mapping[str, Any] | Prediction]",
    truths: "Split | Sequence[Mapping[str, Any]]",
    classes: Sequence[str] | None = None,
    *,
    threshold: float = 0.5,
) -> Scores:
    """Scores one dict of `boxes` (pixel corners), `scores` and `labels` per image. Values are tensors, arrays or lists.

    `truths` is a split of a data set, or one dict per image of `boxes` and `labels`, and optionally `difficult`,
    `iscrowd` and `area`. Labels index `classes`, which a split brings with it. Precision, recall and F1 count
    the detections that score above `threshold`. A class without detections scores 0. Boxes in 0..1 on one side and
    pixels on the other are an error.

    >>> found = [{"boxes": [[0, 0, 10, 10]], "scores": [0.9], "labels": [0]}]
    >>> score_detections(found, [{"boxes": [[0, 0, 10, 10]], "labels": [0]}], ["cat"]).voc_map
    1.0
    """
    return score_arrays(*as_arrays(detections, truths, classes), threshold)


def as_arrays(
    detections: "Sequence[Mapping[str, Any] | Prediction]",
    truths: "Split | Sequence[Mapping[str, Any]]",
    classes: Sequence[str] | None = None,
) -> tuple[list[Found], list[Truths], list[str]]:
    names = list(getattr(truths, "classes", ()) if classes is None else classes)
    if not names or len(set(names)) != len(names):
        raise FastdetError(f"classes must give each label a name of its own; got {names}")
    if len(detections) != len(truths) or not len(truths):
        raise FastdetError(
            f"got detections for {len(detections)} images and truths for {len(truths)}; "
            "both need one entry per image, and at least one"
        )
    found = [as_found(_fields(image), len(names), f"detections[{index}]") for index, image in enumerate(detections)]
    wanted = [as_truths(_fields(image), len(names), f"truths[{index}]") for index, image in enumerate(truths)]
    # A predictor's results are in pixels for sure.
    check_units(found, wanted, found_in_pixels=not any(isinstance(image, Mapping) for image in detections))
    return found, wanted, names


def score_arrays(found: list[Found], wanted: list[Truths], names: list[str], threshold: float) -> Scores:
    objects = np.bincount(np.concatenate([image.labels[~image.ignore] for image in wanted]), minlength=len(names))
    limit = detection_limit(wanted)
    coco = coco_figures(found, wanted, len(names), limit)
    curves, pooled_curve = voc_curves(found, wanted, objects)
    per_class = {
        names[label]: ClassScores(
            objects=int(objects[label]),
            ap=float(coco["ap"][label]),
            ap50=float(coco["ap50"][label]),
            voc_ap=curve.all_point_ap(),
            voc_ap_11point=curve.eleven_point_ap(),
            **curve.at(threshold)._asdict(),
            curve=curve,
        )
        for label, curve in curves.items()
    }
    means = {name: _mean(values[~np.isnan(values)]) for name, values in coco.items()}
    return Scores(len(wanted), means, per_class, limit, pooled_curve, threshold, *pooled_curve.at(threshold))


def _fields(image: Any) -> Mapping[str, Any]:
    if isinstance(image, Mapping):
        return image
    return {key: getattr(image, key) for key in _FIELDS if hasattr(image, key)}


def _mean(values: Iterable[float]) -> float | None:
    numbers = list(values)
    return float(np.mean(numbers)) if numbers else None
