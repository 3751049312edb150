"""Which of a model's candidate boxes become detections. Prediction and export share it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.data.class_names import match_classes
from fastdet.errors import FastdetError, option_name
from fastdet.prediction.postprocess import detection_options

_MAX_LISTED_CLASSES = 30


@dataclass(frozen=True)
class Selection:
    """The user's options, checked. `labels` are those of the classes to keep, or None for all."""

    min_score: float
    iou_threshold: float
    max_detections: int
    labels: Sequence[int] | None = None
    class_agnostic: bool = False

    def __post_init__(self) -> None:
        self.options()

    def options(self) -> dict[str, Any]:
        """The keywords of `Detector.detect`, which has no filter on classes."""
        thresholds = detection_options(self.min_score, self.iou_threshold, self.max_detections)
        return {**thresholds, "class_agnostic": self.class_agnostic}

    def wanted(self, scores: Tensor) -> Tensor:
        """`scores [B,N,C]`, with 0 for other classes, which so neither suppress a box nor count towards the cap."""
        if self.labels is None:
            return scores
        labels = set(self.labels)
        is_wanted = [float(label in labels) for label in range(scores.shape[2])]
        return scores * torch.tensor(is_wanted, dtype=scores.dtype, device="cpu").to(scores.device, non_blocking=True)

    def detect(self, boxes: Tensor, scores: Tensor) -> ops.Detections:
        return ops.multiclass_nms(boxes, self.wanted(scores), **self.options())

    def best_scores(self, scores: Tensor) -> Tensor:
        """Each image's highest, whether it passes or not. It is -1 if all are NaN."""
        return self.wanted(scores).nan_to_num(-1.0).amax(dim=(1, 2))


def labels_of(names: str | Iterable[str], classes: Sequence[str]) -> list[int]:
    """The positions in `classes` of these names. Commas separate names, unless the whole is a class's name."""
    labels: set[int] = set()
    for name in map(str, [names] if isinstance(names, str) or not isinstance(names, Iterable) else names):
        for part in [name] if match_classes([name], classes) != [None] else name.split(","):
            (label,) = match_classes([part], classes)
            if label is None:
                listed = ", ".join(classes[:_MAX_LISTED_CLASSES]) + (", ..." if classes[_MAX_LISTED_CLASSES:] else "")
                raise FastdetError(f"{option_name('classes')} names {part!r}, which the model lacks. It has: {listed}")
            labels.add(label)
    if not labels:
        raise FastdetError(f"{option_name('classes')} must name at least one class")
    return sorted(labels)
