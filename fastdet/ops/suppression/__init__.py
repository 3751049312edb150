"""Non-maximum suppression."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdet.ops import rotated
from fastdet.ops.core.checks import (
    FLOATS,
    MASKS,
    NUMBERS,
    box_shape,
    check_beside,
    in_compute_dtype,
    is_no_boxes,
    number,
    promote,
    wrong_type,
)
from fastdet.ops.core.dispatch import Operator
from fastdet.ops.core.tracing import is_exporting_onnx, is_scripting

__all__ = ["batched_nms", "nms"]

_IDS = (torch.int64, *[dtype for dtype in NUMBERS if dtype is not torch.int64], *MASKS)


def _as_integers(ids: Tensor) -> Tensor:
    """Integers that are equal where the ids are."""
    if ids.is_floating_point() and not is_exporting_onnx():  # ONNX compares floats, and cannot read their bits
        ids = in_compute_dtype(ids) + 0.0  # turns -0 into 0
        return ids.view(torch.int64 if ids.dtype is torch.float64 else torch.int32).long()
    return ids if ids.is_floating_point() else ids.long()


def prepare_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float, columns: int = 4
) -> tuple[Any, ...]:
    try:
        shape = (box_shape("boxes", boxes, ("N",), FLOATS, columns)[0],)
    except ValueError:
        if not is_no_boxes(boxes):
            raise
        boxes, shape = boxes.reshape(0, columns), (0,)
    check_beside("scores", scores, shape, boxes)
    if groups is not None:
        check_beside("idxs", groups, shape, boxes, _IDS)
        groups = groups if groups.dtype is torch.int64 else _as_integers(groups)
    boxes, scores = promote(boxes, scores)
    return boxes, scores, groups, number("iou_threshold", iou_threshold, 0.0, 1.0)


def _fake(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_nms = Operator(
    __name__,
    "nms(Tensor boxes, Tensor scores, Tensor? groups, float iou_threshold) -> Tensor",
    prepare_nms,
    _fake,
    onnx="onnx",
)
_rotated = Operator(
    rotated.__name__,
    "rotated_nms(Tensor boxes, Tensor scores, Tensor? groups, float iou_threshold) -> Tensor",
    partial(prepare_nms, columns=rotated.COLUMNS),
    _fake,
    onnx="onnx",
)


def _scripted(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float) -> Tensor:
    if boxes.dim() == 2 and boxes.shape[1] == 5:
        kept: Tensor = torch.ops.fastdet.rotated_nms(boxes, scores, groups, iou_threshold)
    else:
        kept = torch.ops.fastdet.nms(boxes, scores, groups, iou_threshold)
    return kept


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Exact greedy non-maximum suppression, in linear memory.

    A row with a NaN score or a coordinate that is not finite is never kept and affects no other.

    Args:
        boxes: `[N,4]`, or `[N,5]` for rotated boxes: `cx, cy, w, h` and degrees, anticlockwise.
        scores: `[N]`.
        iou_threshold: A box goes when its IoU with a kept box is strictly above it.

    Returns:
        The int64 indices of the kept boxes, by falling score.

    >>> nms(torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9], [20, 20, 30, 30]]), torch.tensor([0.5, 0.9, 0.7]), 0.5)
    tensor([1, 2])
    >>> nms(torch.tensor([[0.0, 0, 9, 2, 45], [0, 0, 9, 2, 48], [0, 0, 9, 2, -45]]), torch.tensor([0.5, 0.9, 0.7]), 0.5)
    tensor([1, 2])
    """
    if is_scripting():
        kept = _scripted(boxes, scores, None, iou_threshold)
    else:
        kept = (_rotated if rotated.is_rotated(boxes) else _nms).call(boxes, scores, None, iou_threshold)
    return kept


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` within each group, such as a class.

    Args:
        boxes: `[N,4]`, or `[N,5]` for rotated boxes: `cx, cy, w, h` and degrees, anticlockwise.
        scores: `[N]`.
        idxs: `[N]`, of any numbers. Only boxes with equal ones suppress one another.
        iou_threshold: A box goes when its IoU with a kept box of its group is strictly above it.

    Returns:
        The int64 indices of the kept boxes of all groups, by falling score.

    >>> batched_nms(torch.tensor([[0.0, 0, 9, 9]] * 3), torch.tensor([0.5, 0.9, 0.7]), torch.tensor([4, 4, -1]), 0.5)
    tensor([1, 2])
    """
    if is_scripting():
        kept = _scripted(boxes, scores, idxs, iou_threshold)
    elif isinstance(idxs, (Tensor, torch.fx.Proxy)):
        kept = (_rotated if rotated.is_rotated(boxes) else _nms).call(boxes, scores, idxs, iou_threshold)
    else:
        raise wrong_type("idxs", idxs)
    return kept
