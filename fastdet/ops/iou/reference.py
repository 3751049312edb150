"""The IoU of all pairs."""

from torch import Tensor

from fastdet.ops.core.geometry import paired_iou


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return paired_iou(boxes1.unsqueeze(-2), boxes2.unsqueeze(-3))
