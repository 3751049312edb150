"""Non-maximum suppression."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops._checks import INTEGERS, box_shape, check_beside, compute_dtype, constant, dense, number
from fastdet.ops._dispatch import define


def _fake(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_nms = define("nms(Tensor boxes, Tensor scores, Tensor? groups, float iou_threshold) -> Tensor", _fake)


def _suppress(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float) -> Tensor:
    dtype = compute_dtype(boxes, scores)
    threshold = number("iou_threshold", iou_threshold, 0, 1)
    kept: Tensor = _nms(constant(boxes, dtype), constant(scores, dtype), groups, threshold)
    return kept


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The int64 indices, by falling score, of the `boxes [N,4]` that survive exact greedy suppression.

    A box goes when its IoU with a kept box is strictly above the threshold. A row with a NaN score or a coordinate that
    is not finite is never kept and affects no other.

    >>> nms(torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9], [20, 20, 30, 30]]), torch.tensor([0.5, 0.9, 0.7]), 0.5)
    tensor([1, 2])
    """
    check_beside("scores", scores, (box_shape("boxes", boxes, "N")[0],), boxes)
    return _suppress(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` in which only boxes with the same integer in `idxs [N]` suppress one another.

    >>> batched_nms(torch.tensor([[0.0, 0, 9, 9]] * 3), torch.tensor([0.5, 0.9, 0.7]), torch.tensor([4, 4, -1]), 0.5)
    tensor([1, 2])
    """
    shape = (box_shape("boxes", boxes, "N")[0],)
    check_beside("scores", scores, shape, boxes)
    check_beside("idxs", idxs, shape, boxes, INTEGERS)
    return _suppress(boxes, scores, dense(idxs, torch.int64), iou_threshold)
