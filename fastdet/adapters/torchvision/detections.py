"""The steps of post-processing that torchvision's detectors share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import boxes as box_ops

from fastdet import ops
from fastdet.adapters.torchvision.overriding import require_unpatched

Detections = list[dict[str, Tensor]]
ImageSizes = list[tuple[int, int]]


def require_known_nms() -> None:
    require_unpatched(box_ops, "nms", "batched_nms")


def survivors(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, limit: int) -> Tensor:
    return ops.batched_nms(boxes.detach(), scores.detach(), groups, iou_threshold)[:limit]


def best_pairs(values: Tensor, floor: float, limit: int) -> tuple[Tensor, Tensor]:
    """The rows and columns `[B,K]` of each image's highest `values [B,A,C]` above the floor, padded with -1."""
    batch, rows, columns = values.shape
    limit = min(limit, rows * columns)
    points = values.new_zeros((), dtype=torch.float32).expand(batch, rows, 4)  # which suppress nothing
    found = ops.multiclass_nms(
        points, values.detach(), score_threshold=floor, max_candidates=limit, max_detections=limit
    )
    return found.indices, found.labels


def detect_by_level(
    model: Any,
    candidates: Sequence[tuple[Tensor, Tensor, Tensor]],
    decode: Callable[[Tensor, Tensor], Tensor],
    offsets: Sequence[Tensor],
    anchors: Sequence[Sequence[Tensor]],
    image_sizes: ImageSizes,
) -> Detections:
    """RetinaNet's and FCOS's detections, from each level's `best_pairs` and their scores. Only those are decoded."""
    images = torch.arange(len(image_sizes), device=offsets[0].device)[:, None]
    rows, labels, scores = zip(*candidates, strict=True)
    all_offsets = torch.cat([level[images, own] for level, own in zip(offsets, rows, strict=True)], 1)
    all_labels, all_scores = torch.cat(labels, 1), torch.cat(scores, 1)
    passing = (all_labels >= 0) & (all_scores > model.score_thresh)

    detections = []
    for image, size in enumerate(image_sizes):
        own_anchors = torch.cat([level[own[image]] for level, own in zip(anchors[image], rows, strict=True)])
        chosen = passing[image].nonzero()[:, 0]
        boxes = box_ops.clip_boxes_to_image(decode(all_offsets[image, chosen], own_anchors[chosen]), size)
        found = {"boxes": boxes, "scores": all_scores[image, chosen], "labels": all_labels[image, chosen]}
        kept = survivors(boxes, found["scores"], found["labels"], model.nms_thresh, model.detections_per_img)
        detections.append({name: values[kept] for name, values in found.items()})
    return detections
