"""The one step from a model's detections to the user's, shared by validation, prediction and export."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.ops import Detections

MAX_DETECTIONS_LIMIT = 100_000  # outputs are padded to this many rows per image


def detection_options(min_score: float, iou_threshold: float, max_detections: int) -> dict[str, Any]:
    """The user's thresholds, checked, as the keywords of `Detector.detect`."""
    for name, value in (("min_score", min_score), ("iou_threshold", iou_threshold)):
        if not 0 <= value <= 1:
            raise FastdetError(f"{name} must be from 0 to 1, got {value}")
    if not 1 <= max_detections <= MAX_DETECTIONS_LIMIT:
        raise FastdetError(f"max_detections must be from 1 to {MAX_DETECTIONS_LIMIT:,}, got {max_detections}")
    return {"score_threshold": min_score, "iou_threshold": iou_threshold, "max_detections": max_detections}


def clip_to_image(boxes: Tensor) -> Tensor:
    return boxes.clamp(0.0, 1.0)


def to_pixels(detections: Detections, sizes: Sequence[Sequence[int]] | Tensor) -> list[dict[str, Tensor]]:
    """One dict of `boxes`, `scores` and `labels` per image, on the CPU, with boxes clipped and in its pixels.

    `detections` is in 0..1 coordinates, and `sizes` holds each image's width and height.
    """
    scale = torch.as_tensor(sizes, device="cpu").reshape(-1, 1, 2).repeat(1, 1, 2)
    pixels = clip_to_image(detections.boxes.cpu()) * scale
    columns = {"boxes": pixels, "scores": detections.scores, "labels": detections.labels}
    # Every torch call gives up the GIL and queues for it behind the decoding threads; numpy's small copies do not.
    arrays = {name: column.numpy(force=True) for name, column in columns.items()}
    # Copies, so that a kept result holds neither its batch's padding nor pinned memory.
    return [
        {name: torch.from_numpy(array[image, :count].copy()) for name, array in arrays.items()}
        for image, count in enumerate(detections.counts.tolist())
    ]
