"""Intersection over union."""

import torch
from torch import Tensor

from fastdet.ops.core.autograd import Gradient
from fastdet.ops.core.checks import NUMBERS, box_shape, check_device, is_no_boxes, promote
from fastdet.ops.core.dispatch import Operator
from fastdet.ops.core.geometry import area, corners, overlap
from fastdet.ops.core.tracing import is_plain_eager, is_scripting
from fastdet.ops.core.vmap import Batched

__all__ = ["box_iou"]


def _prepare(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    try:
        shape1 = box_shape("boxes1", boxes1, ("...", "N"), NUMBERS)
        shape2 = box_shape("boxes2", boxes2, ("...", "M"), NUMBERS)
    except ValueError:
        if not (is_no_boxes(boxes1) or is_no_boxes(boxes2)):
            raise
        return _prepare(*[boxes.reshape(0, 4) if is_no_boxes(boxes) else boxes for boxes in (boxes1, boxes2)])
    check_device("boxes2", boxes2, boxes1)
    boxes1, boxes2 = promote(boxes1, boxes2)
    if (len(shape1) > 2 or len(shape2) > 2) and shape1[:-2] != shape2[:-2]:
        if any(a != b and a != 1 and b != 1 for a, b in zip(shape1[-3::-1], shape2[-3::-1], strict=False)):
            raise ValueError(f"boxes2's shape {list(shape2)} must broadcast with boxes1's {list(shape1)} before M")
        leading = torch.broadcast_shapes(shape1[:-2], shape2[:-2])  # type: ignore[no-untyped-call]
        return boxes1.expand(*leading, -1, 4), boxes2.expand(*leading, -1, 4)
    return boxes1, boxes2


def _gradient_of_first(gradient: Tensor, boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The gradient for `boxes1`. It is 0 for pairs that do not overlap; equal edges share theirs."""
    a, b = (boxes.where(area(boxes).isfinite()[..., None], 0) for boxes in (boxes1, boxes2))
    a, b = a.unsqueeze(-2), b.unsqueeze(-3)
    width, height, intersection, union = overlap(a, b)
    meet = intersection > 0
    union = union.where(meet, 1)
    by_area = (-gradient * (intersection / union) / union).where(meet, 0)
    by_sides = (gradient / union - by_area).where(meet, 0)[..., None] * torch.stack([height, width], dim=-1)
    by_size = by_area[..., None] * (a[..., 2:] - a[..., :2]).flip(-1)
    low = by_size + by_sides * ((a[..., :2] - b[..., :2]).sign() + 1) / 2
    high = by_size + by_sides * ((b[..., 2:] - a[..., 2:]).sign() + 1) / 2
    return torch.cat([-low.sum(-2), high.sum(-2)], dim=-1)


def _backward(first: bool, second: bool, gradient: Tensor, boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor | None, ...]:
    return (
        _gradient_of_first(gradient, boxes1, boxes2) if first else None,
        _gradient_of_first(gradient.mT, boxes2, boxes1) if second else None,
    )


_box_iou = Operator(
    __name__,
    "box_iou(Tensor boxes1, Tensor boxes2) -> Tensor",
    _prepare,
    fake=lambda boxes1, boxes2: boxes1.new_empty((*boxes1.shape[:-1], boxes2.shape[-2])),
    gradient=Gradient(_backward, arguments=2, selective=True),
    batched=Batched(("boxes1", "boxes2"), any_rank=True),
    onnx="reference",
)


def _checked_if_eager(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    """Names a bad argument before its format is converted. A tracer would bake the checks in."""
    return _prepare(boxes1, boxes2) if is_plain_eager(()) else (boxes1, boxes2)


def _to_corners(boxes: Tensor, other: Tensor, fmt: str) -> Tensor:
    """In the compute dtype of both. TorchScript compiles this."""
    boxes = boxes.to(torch.promote_types(torch.promote_types(boxes.dtype, other.dtype), torch.float32))
    if fmt == "xywh":
        return torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], dim=-1)
    if fmt == "cxcywh":
        return corners(boxes[..., :2], boxes[..., 2:])
    raise ValueError(f"fmt must be 'xyxy', 'xywh' or 'cxcywh', got '{fmt}'")


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """The intersection over union of every pair of boxes. Differentiable twice.

    It is 0, never NaN, for a box that is empty, inverted or not finite.

    Args:
        boxes1: `[...,N,4]`. Integers count as float32.
        boxes2: `[...,M,4]`. The leading dimensions broadcast with those of `boxes1`.
        fmt: `xyxy`, `xywh` or `cxcywh`.

    Returns:
        `[...,N,M]`.

    >>> box_iou(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 0, 2, 2], [5, 5, 5, 5]]))
    tensor([[0.5000, 0.0000]])
    """
    if fmt != "xyxy":
        if not is_scripting():
            boxes1, boxes2 = _checked_if_eager(boxes1, boxes2)
        boxes1, boxes2 = _to_corners(boxes1, boxes2, fmt), _to_corners(boxes2, boxes1, fmt)
    if is_scripting():
        iou: Tensor = torch.ops.fastdet.box_iou(boxes1, boxes2)
    else:
        iou = _box_iou.call(boxes1, boxes2)
    return iou
