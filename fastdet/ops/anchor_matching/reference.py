"""Matching anchors to truths by two IoU thresholds."""

import torch
from torch import Tensor

from fastdet.ops.core.geometry import is_object
from fastdet.ops.iou.reference import box_iou

BACKGROUND, IGNORED = -1, -2


def match_anchors(anchors: Tensor, boxes: Tensor, labels: Tensor, high: float, low: float, rescue: bool) -> Tensor:
    if labels.numel() == 0 or len(anchors) == 0:
        return labels.new_full((len(labels), len(anchors)), BACKGROUND)
    iou = box_iou(boxes, anchors).masked_fill(~is_object(boxes, labels)[:, :, None], -1)
    best_iou, best_truth = iou.max(1)
    matched = best_iou >= high
    if rescue:
        matched |= ((iou == iou.amax(2, keepdim=True)) & (iou > 0)).any(1)
    return best_truth.where(matched, torch.where(best_iou >= low, IGNORED, BACKGROUND))
