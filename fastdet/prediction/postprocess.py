"""The one step from a model's detections to the user's, shared by validation, prediction and export."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from fastdet.ops import Detections


def clip_to_image(boxes: Tensor) -> Tensor:
    return boxes.clamp(0.0, 1.0)


def to_pixels(detections: "Detections", sizes: Sequence[Sequence[int]] | Tensor) -> list[dict[str, Tensor]]:
    """One dict of `boxes`, `scores` and `labels` per image, on the CPU, with boxes clipped and in its pixels.

    `detections` is in 0..1 coordinates, and `sizes` holds each image's width and height.
    """
    scale = torch.as_tensor(sizes, device="cpu").reshape(-1, 1, 2).repeat(1, 1, 2)
    pixels = clip_to_image(detections.boxes.cpu()) * scale
    # Copies, so that a kept result holds neither its batch's padding nor pinned memory.
    return [
        {"boxes": boxes[:count].clone(), "scores": scores[:count].clone(), "labels": labels[:count].clone()}
        for boxes, scores, labels, count in zip(
            pixels, detections.scores.cpu(), detections.labels.cpu(), detections.counts.tolist(), strict=True
        )
    ]
