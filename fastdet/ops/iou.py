"""Intersection over union."""

from typing import Any

import torch
from torch import Tensor

from fastdet.backends.reference.iou import area, corners
from fastdet.ops._checks import box_shape, check_beside, compute_dtype, dense
from fastdet.ops._dispatch import Gradient, define, save_inputs


def _gradient_of_first(gradient: Tensor, boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The gradient for `boxes1`. It is 0 for pairs that do not overlap; equal edges share theirs."""
    a, b = (boxes.where(area(boxes).isfinite()[..., None], 0) for boxes in (boxes1, boxes2))
    a, b = a.unsqueeze(-2), b.unsqueeze(-3)
    sides = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    overlap = intersection > 0
    union = ((area(a) + area(b)) - intersection).where(overlap, 1)
    by_area = (-gradient * (intersection / union) / union).where(overlap, 0)
    by_sides = (gradient / union - by_area).where(overlap, 0)[..., None] * sides.flip(-1)
    by_size = by_area[..., None] * (a[..., 2:] - a[..., :2]).flip(-1)
    low = by_size + by_sides * ((a[..., :2] - b[..., :2]).sign() + 1) / 2
    high = by_size + by_sides * ((b[..., 2:] - a[..., 2:]).sign() + 1) / 2
    return torch.cat([-low.sum(-2), high.sum(-2)], dim=-1)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    boxes1, boxes2 = ctx.saved_tensors
    return (
        _gradient_of_first(gradient, boxes1, boxes2) if ctx.needs_input_grad[0] else None,
        _gradient_of_first(gradient.mT, boxes2, boxes1) if ctx.needs_input_grad[1] else None,
    )


_box_iou = define(
    "box_iou(Tensor boxes1, Tensor boxes2) -> Tensor",
    lambda boxes1, boxes2: boxes1.new_empty((*boxes1.shape[:-1], boxes2.shape[-2])),
    Gradient(save_inputs, _backward),
)


def _to_corners(boxes: Tensor, fmt: str) -> Tensor:
    if fmt == "xywh":
        return torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], dim=-1)
    if fmt == "cxcywh":
        return corners(boxes[..., :2], boxes[..., 2:])
    raise ValueError(f"fmt must be 'xyxy', 'xywh' or 'cxcywh', got {fmt!r}")


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """The IoU `[...,N,M]` of every box in `boxes1 [...,N,4]` with every box in `boxes2 [...,M,4]`. Differentiable.

    Leading dimensions broadcast. `fmt` is `xyxy`, `xywh` or `cxcywh`. The IoU is 0, never NaN, for a box that is empty,
    inverted or not finite.

    >>> box_iou(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 0, 2, 2], [5, 5, 5, 5]]))
    tensor([[0.5000, 0.0000]])
    """
    shape1, shape2 = box_shape("boxes1", boxes1, "...", "N"), box_shape("boxes2", boxes2, "...", "M")
    check_beside("boxes2", boxes2, shape2, boxes1)
    if (len(shape1) > 2 or len(shape2) > 2) and shape1[:-2] != shape2[:-2]:
        if any(a != b and a != 1 and b != 1 for a, b in zip(shape1[-3::-1], shape2[-3::-1], strict=False)):
            raise ValueError(f"boxes2's shape {list(shape2)} must broadcast with boxes1's {list(shape1)} before M")
        leading = torch.broadcast_shapes(shape1[:-2], shape2[:-2])  # type: ignore[no-untyped-call]
        boxes1, boxes2 = boxes1.expand(*leading, -1, 4), boxes2.expand(*leading, -1, 4)
    dtype = compute_dtype(boxes1, boxes2)
    boxes1, boxes2 = dense(boxes1, dtype), dense(boxes2, dtype)
    if fmt != "xyxy":
        boxes1, boxes2 = _to_corners(boxes1, fmt), _to_corners(boxes2, fmt)
    iou: Tensor = _box_iou(boxes1, boxes2)
    return iou
