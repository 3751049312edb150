"""Intersection over union, and its variants, of all pairs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastdet.ops import rotated
from fastdet.ops.core import iou_variants
from fastdet.ops.core.autograd import Gradient, in_forward_mode
from fastdet.ops.core.checks import (
    NUMBERS,
    box_shape,
    broadcast_boxes,
    check_beside,
    check_device,
    integer,
    is_no_boxes,
    number,
    promote,
)
from fastdet.ops.core.dispatch import Operator
from fastdet.ops.core.geometry import corners
from fastdet.ops.core.tracing import is_plain_eager, is_scripting
from fastdet.ops.core.vmap import Batched
from fastdet.ops.iou import reference

__all__ = ["box_iou", "complete_box_iou", "distance_box_iou", "generalized_box_iou"]


def _prepare(boxes1: Tensor, boxes2: Tensor, columns: int = 4) -> tuple[Tensor, Tensor]:
    try:
        shape1 = box_shape("boxes1", boxes1, ("...", "N"), NUMBERS, columns)
        shape2 = box_shape("boxes2", boxes2, ("...", "M"), NUMBERS, columns)
    except ValueError:
        if not (is_no_boxes(boxes1) or is_no_boxes(boxes2)):
            raise
        boxes1, boxes2 = (boxes.reshape(0, columns) if is_no_boxes(boxes) else boxes for boxes in (boxes1, boxes2))
        return _prepare(boxes1, boxes2, columns)
    check_device("boxes2", boxes2, boxes1)
    boxes1, boxes2 = promote(boxes1, boxes2)
    if (len(shape1) > 2 or len(shape2) > 2) and shape1[:-2] != shape2[:-2]:
        return broadcast_boxes(boxes1, boxes2, own_axes=2)
    return boxes1, boxes2


def _prepare_variant(
    boxes1: Tensor, boxes2: Tensor, kind: int, eps: float, lowest_kind: int = iou_variants.GENERALIZED
) -> tuple[Any, ...]:
    return (
        *_prepare(boxes1, boxes2),
        integer("kind", kind, lowest_kind, iou_variants.COMPLETE),
        number("eps", eps, 0, 1),
    )


def _prepare_backward(upstream: Tensor, boxes1: Tensor, boxes2: Tensor, kind: int, eps: float) -> tuple[Any, ...]:
    boxes1, boxes2, kind, eps = _prepare_variant(boxes1, boxes2, kind, eps, iou_variants.PLAIN)
    check_beside("upstream", upstream, (*boxes1.shape[:-1], boxes2.shape[-2]), boxes1, (boxes1.dtype,))
    return upstream, boxes1, boxes2, kind, eps


def _fake(boxes1: Tensor, boxes2: Tensor, *_: Any) -> Tensor:
    return boxes1.new_empty((*boxes1.shape[:-1], boxes2.shape[-2]))


def _backward(
    upstream: Tensor, boxes1: Tensor, boxes2: Tensor, kind: int = iou_variants.PLAIN, eps: float = 0.0
) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled() or in_forward_mode():  # the gradient is itself to be differentiated
        return reference.box_iou_backward(upstream, boxes1, boxes2, kind, eps)
    return tuple(_box_iou_backward.call_prepared(upstream, boxes1, boxes2, kind, eps))


def _pairwise(schema: str, prepare: Callable[..., tuple[Any, ...]]) -> Operator:
    batched = Batched(("boxes1", "boxes2"), any_rank=True)
    return Operator(__name__, schema, prepare, _fake, Gradient(_backward, arguments=2), batched, onnx="reference")


_box_iou = _pairwise("box_iou(Tensor boxes1, Tensor boxes2) -> Tensor", _prepare)
_variant = _pairwise("box_iou_variant(Tensor boxes1, Tensor boxes2, int kind, float eps) -> Tensor", _prepare_variant)
_box_iou_backward = Operator(
    __name__,
    "box_iou_backward(Tensor upstream, Tensor boxes1, Tensor boxes2, int kind, float eps) -> (Tensor, Tensor)",
    _prepare_backward,
    fake=lambda _, boxes1, boxes2, *__: (boxes1.new_empty(boxes1.shape), boxes2.new_empty(boxes2.shape)),
    batched=Batched(("upstream", "boxes1", "boxes2"), any_rank=True),
)


def _refuse_gradient(*_: Tensor) -> NoReturn:
    raise NotImplementedError("box_iou of rotated boxes has no gradient: detach the boxes or the result")


_rotated = Operator(
    rotated.__name__,
    "rotated_box_iou(Tensor boxes1, Tensor boxes2) -> Tensor",
    partial(_prepare, columns=rotated.COLUMNS),
    _fake,
    Gradient(_refuse_gradient, arguments=2),
    Batched(("boxes1", "boxes2"), any_rank=True),
    onnx="onnx",
)


def _checked_if_eager(boxes1: Tensor, boxes2: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """Names a bad argument before its format is converted. A tracer would bake the checks in."""
    return _prepare(boxes1, boxes2, columns) if is_plain_eager(()) else (boxes1, boxes2)


def _converted(boxes: Tensor, other: Tensor, fmt: str) -> Tensor:
    """As `xyxy` or `cxcywhr`, in the compute dtype of both. TorchScript compiles this."""
    boxes = boxes.to(torch.promote_types(torch.promote_types(boxes.dtype, other.dtype), torch.float32))
    if fmt == "xywh":
        return torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], dim=-1)
    if fmt == "cxcywh":
        return corners(boxes[..., :2], boxes[..., 2:])
    return rotated.to_cxcywhr(boxes, fmt)


def _columns_of(fmt: str) -> int:
    if fmt in ("xywh", "cxcywh"):
        return 4
    if fmt in ("cxcywhr", "xywhr"):
        return 5
    if fmt == "xyxyxyxy":
        return 8
    raise ValueError(f"fmt must be 'xyxy', 'xywh', 'cxcywh', 'cxcywhr', 'xywhr' or 'xyxyxyxy', got '{fmt}'")


def _rotated_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    if is_scripting():
        iou: Tensor = torch.ops.fastdet.rotated_box_iou(boxes1, boxes2)
    else:
        iou = _rotated.call(boxes1, boxes2)
    return iou


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """The intersection over union of every pair of boxes.

    It is `intersection / ((area1 + area2) - intersection)`, and 0, never NaN, for a box that is empty, inverted or not
    finite. For upright boxes it is differentiable twice. In the gradient, boxes that only touch are apart, and equal
    edges share theirs. The backward pass takes linear memory, except under `create_graph=True`, as in `torch.func`.

    For rotated boxes it comes from the true shared area, computed in float64. It is right to 1e-4 for boxes up to 1e11
    times as long as they are wide, and 0 for a box with a centre or side beyond 1e150.

    Args:
        boxes1: `[...,N,K]`. Integers count as float32.
        boxes2: `[...,M,K]`. The leading dimensions broadcast with those of `boxes1`.
        fmt: `xyxy`, `xywh` or `cxcywh` for upright boxes. For rotated ones `cxcywhr`, with any angle in degrees,
            anticlockwise; `xywhr`, which turns about its first corner; or `xyxyxyxy`, a rectangle's corners in order.
            Other formats are first converted to `xyxy` or `cxcywhr` in the compute dtype.

    Returns:
        `[...,N,M]`, in 0..1.

    Raises:
        NotImplementedError: In the backward pass, for rotated boxes.

    >>> box_iou(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 0, 2, 2], [5, 5, 5, 5]]))
    tensor([[0.5000, 0.0000]])
    >>> box_iou(torch.tensor([[0.0, 0, 2, 2, 0]]), torch.tensor([[0.0, 0, 2, 2, 45], [0, 0, 2, 1, 90]]), "cxcywhr")
    tensor([[0.7071, 0.5000]])
    """
    if fmt != "xyxy":
        columns = _columns_of(fmt)
        if fmt != "cxcywhr":
            if not is_scripting():
                boxes1, boxes2 = _checked_if_eager(boxes1, boxes2, columns)
            boxes1, boxes2 = _converted(boxes1, boxes2, fmt), _converted(boxes2, boxes1, fmt)
        if columns > 4:
            return _rotated_iou(boxes1, boxes2)
    if is_scripting():
        iou: Tensor = torch.ops.fastdet.box_iou(boxes1, boxes2)
    else:
        iou = _box_iou.call(boxes1, boxes2)
    return iou


def _box_iou_variant(boxes1: Tensor, boxes2: Tensor, kind: int, eps: float) -> Tensor:
    if is_scripting():
        values: Tensor = torch.ops.fastdet.box_iou_variant(boxes1, boxes2, kind, eps)
    else:
        values = _variant.call(boxes1, boxes2, kind, eps)
    return values


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The GIoU of every pair of boxes (Rezatofighi et al. 2019, arXiv:1902.09630). Differentiable twice.

    It is the IoU less the share of the hull, the smallest box around both, that neither covers.

    Here and in the DIoU and CIoU, a quotient whose divisor is not above 0 counts as 0, so empty boxes give finite
    values and gradients. An inverted box overlaps nothing, and its sides are negative in the penalty. A box that is not
    finite gives NaN.

    Args:
        boxes1: `[...,N,4]`. Integers count as float32.
        boxes2: `[...,M,4]`. The leading dimensions broadcast with those of `boxes1`.

    Returns:
        `[...,N,M]`, in -1..1 unless a box is inverted.

    >>> generalized_box_iou(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 0, 2, 2], [6, 0, 8, 2]]))
    tensor([[ 0.5000, -0.5000]])
    """
    return _box_iou_variant(boxes1, boxes2, iou_variants.GENERALIZED, 0.0)


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """The DIoU of every pair of boxes (Zheng et al. 2020, arXiv:1911.08287). Differentiable twice.

    It is `IoU - d^2 / (c^2 + eps)`, where `d` is the distance between the centres and `c` the diagonal of the smallest
    box around both. A box that is not finite gives NaN.

    Args:
        boxes1: `[...,N,4]`. Integers count as float32.
        boxes2: `[...,M,4]`. The leading dimensions broadcast with those of `boxes1`.
        eps: In 0..1.

    Returns:
        `[...,N,M]`.

    >>> distance_box_iou(torch.tensor([[0.0, 0, 2, 3]]), torch.tensor([[0.0, 0, 2, 3], [2, 0, 4, 3]]))
    tensor([[ 1.0000, -0.1600]])
    """
    return _box_iou_variant(boxes1, boxes2, iou_variants.DISTANCE, eps)


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """The CIoU of every pair of boxes (Zheng et al. 2020, arXiv:1911.08287). Differentiable twice.

    It is `DIoU - alpha * v`, where `v` is `4 / pi^2` times the squared difference of the boxes' `atan(width / height)`,
    which is 0 for a point. `alpha = v / (1 - IoU + v + eps)` is a constant in the gradient. A box that is not finite
    gives NaN.

    Args:
        boxes1: `[...,N,4]`. Integers count as float32.
        boxes2: `[...,M,4]`. The leading dimensions broadcast with those of `boxes1`.
        eps: In 0..1. It is also the DIoU's.

    Returns:
        `[...,N,M]`.

    >>> complete_box_iou(torch.tensor([[-2.0, 0, 2, 0]]), torch.tensor([[-1.0, 0, 1, 0], [0, -2, 0, 2]]))
    tensor([[ 0.0000, -0.5000]])
    """
    return _box_iou_variant(boxes1, boxes2, iou_variants.COMPLETE, eps)
