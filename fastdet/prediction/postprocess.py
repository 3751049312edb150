"""The one step from a model's detections to the user's, shared by validation, prediction and export."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet.data import Split
from fastdet.errors import FastdetError, option_name
from fastdet.framing import Framing
from fastdet.models.detector import DEFAULT_MAX_DETECTIONS
from fastdet.models.model_file import MAX_DETECTIONS_LIMIT
from fastdet.ops import Detections
from fastdet.prediction.merging import place, unpadded

_DETECTIONS_PER_OBJECT = 2  # room for misses among the hits, and for somewhat more crowded images


def detection_options(min_score: float, iou_threshold: float, max_detections: int) -> dict[str, Any]:
    """The user's thresholds, checked, as the keywords of `Detector.detect`."""
    limits = {
        "min_score": (min_score, 0, 1),
        "iou_threshold": (iou_threshold, 0, 1),
        "max_detections": (max_detections, 1, MAX_DETECTIONS_LIMIT),
    }
    for name, (value, low, high) in limits.items():
        if not low <= value <= high:
            raise FastdetError(f"{option_name(name)} must be from {low} to {high:,}, got {value}")
    return {"score_threshold": min_score, "iou_threshold": iou_threshold, "max_detections": max_detections}


def max_detections_for(*splits: Split) -> int:
    """A cap on the detections per image that does not hold back a good detector on these images."""
    most_objects = max(int(np.diff(split.offsets).max(initial=0)) for split in splits)
    return min(max(DEFAULT_MAX_DETECTIONS, _DETECTIONS_PER_OBJECT * most_objects), MAX_DETECTIONS_LIMIT)


def clip_to_image(boxes: Tensor) -> Tensor:
    return boxes.clamp(0.0, 1.0)


def to_pixels(detections: Detections, sizes: Sequence[Sequence[int]] | Tensor) -> list[dict[str, Tensor]]:
    """One dict of `boxes`, `scores` and `labels` per image, on the CPU, with boxes clipped and in its pixels.

    `detections` is in 0..1 of stretched images, and `sizes` holds each image's width and height.
    """
    whole = [(width, height) for width, height in torch.as_tensor(sizes).reshape(-1, 2).tolist()]
    rows = zip(unpadded(detections), whole, strict=True)
    return [place(found, Framing((1, 1)).tiles(*size)[0], size) for found, size in rows]
