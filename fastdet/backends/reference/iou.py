"""Box geometry and intersection over union."""

import torch
from torch import Tensor


def corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def is_object(boxes: Tensor, labels: Tensor) -> Tensor:
    """Which truths count: those that are not padding, empty, inverted or non-finite."""
    return (labels >= 0) & (boxes[..., 2:] > boxes[..., :2]).all(-1) & boxes.isfinite().all(-1)


def is_bad_label(labels: Tensor, num_classes: int) -> Tensor:
    return (labels < -1) | (labels >= num_classes)


def area(boxes: Tensor) -> Tensor:
    """NaN for a box that is not finite, which makes every IoU with it 0."""
    width, height = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).unbind(-1)
    return torch.where(boxes.isfinite().all(-1), width * height, torch.nan)


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of each box of `a` with the box of `b` that it broadcasts against."""
    width = (torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])).clamp(min=0)
    height = (torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])).clamp(min=0)
    intersection = width * height
    union = (area(a) + area(b)) - intersection
    return torch.where(union > 0, intersection / union, 0)


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return paired_iou(boxes1.unsqueeze(-2), boxes2.unsqueeze(-3))
