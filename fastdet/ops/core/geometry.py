"""The box arithmetic that the reference kernels share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The largest exponent that decoding applies.
MAX_LOG_SCALE = math.log(1000 / 16)
# The smallest normal float32: it keeps an empty box finite and changes no other.
MIN_SIZE_RATIO = torch.finfo(torch.float32).tiny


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


class Overlap(NamedTuple):
    """Of each box with the box that it broadcasts against. Unless the union is above 0, the IoU is 0."""

    width: Tensor
    height: Tensor
    intersection: Tensor
    union: Tensor


def overlap(a: Tensor, b: Tensor) -> Overlap:
    width = (torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])).clamp(min=0)
    height = (torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])).clamp(min=0)
    intersection = width * height
    return Overlap(width, height, intersection, (area(a) + area(b)) - intersection)


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    _, _, intersection, union = overlap(a, b)
    return torch.where(union > 0, intersection / union, 0)


def paired_ios(a: Tensor, b: Tensor) -> Tensor:
    """The intersection over the smaller area, or 0 unless both areas are finite and above 0."""
    smaller, larger = torch.minimum(area(a), area(b)), torch.maximum(area(a), area(b))
    return torch.where((smaller > 0) & larger.isfinite(), overlap(a, b).intersection / smaller, 0)
