"""Losses from the variants of the IoU, for paired boxes."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops.core import iou_variants
from fastdet.ops.core.checks import (
    NUMBERS,
    broadcast_boxes,
    check_device,
    integer,
    is_no_boxes,
    number,
    shape_of,
    wrong_shape,
)
from fastdet.ops.core.elementwise import elementwise_operator, reduction_code
from fastdet.ops.core.tracing import is_scripting

__all__ = ["complete_box_iou_loss", "distance_box_iou_loss", "generalized_box_iou_loss"]


def _checked_boxes(name: str, boxes: Tensor) -> Tensor:
    shape = shape_of(name, boxes, NUMBERS)
    if len(shape) > 0 and shape[-1] == 4:
        return boxes
    if is_no_boxes(boxes):
        return boxes.reshape(0, 4)
    raise wrong_shape(name, shape, "...", 4)


def _check(boxes1: Tensor, boxes2: Tensor, kind: int, eps: float, alpha_eps: float) -> tuple[Any, ...]:
    boxes1, boxes2 = _checked_boxes("boxes1", boxes1), _checked_boxes("boxes2", boxes2)
    check_device("boxes2", boxes2, boxes1)
    if boxes1.shape != boxes2.shape:
        boxes1, boxes2 = broadcast_boxes(boxes1, boxes2, own_axes=1)
    kind = integer("kind", kind, iou_variants.GENERALIZED, iou_variants.COMPLETE)
    return boxes1, boxes2, kind, number("eps", eps, 0, 1), number("eps", alpha_eps, 0, 1)


_loss = elementwise_operator(
    __name__,
    "box_iou_loss",
    ("boxes1", "boxes2"),
    "int kind, float eps, float alpha_eps",
    width=4,
    check=_check,
    onnx="reference",
)


def _box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str, kind: int, eps: float, alpha_eps: float) -> Tensor:
    if is_scripting():
        loss: Tensor = torch.ops.fastdet.box_iou_loss(boxes1, boxes2, reduction_code(reduction), kind, eps, alpha_eps)
    else:
        loss = _loss.call(boxes1, boxes2, reduction_code(reduction), kind, eps, alpha_eps)
    return loss


def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """`1 - GIoU` of each box with its partner (Rezatofighi et al. 2019, arXiv:1902.09630).

    See `generalized_box_iou`. Empty boxes give a finite loss, and a box that is not finite gives NaN.

    Args:
        boxes1: `[...,4]`. Integers count as float32.
        boxes2: `[...,4]`, which broadcasts with `boxes1`. Both take gradients.
        reduction: `none`, `mean` or `sum`. The mean of no boxes is 0.
        eps: In 0..1. It is added to both divisors: the union, and the area of the smallest box around both.

    Returns:
        `[...]`, or one number.

    >>> generalized_box_iou_loss(torch.tensor([[1.0, 0, 2, 2], [6, 0, 8, 2]]), torch.tensor([0.0, 0, 2, 2]))
    tensor([0.5000, 1.5000])
    """
    return _box_iou_loss(boxes1, boxes2, reduction, iou_variants.GENERALIZED, eps, 0.0)


def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """`1 - DIoU` of each box with its partner (Zheng et al. 2020, arXiv:1911.08287).

    See `distance_box_iou`. Empty boxes give a finite loss, and a box that is not finite gives NaN.

    Args:
        boxes1: `[...,4]`. Integers count as float32.
        boxes2: `[...,4]`, which broadcasts with `boxes1`. Both take gradients.
        reduction: `none`, `mean` or `sum`. The mean of no boxes is 0.
        eps: In 0..1. It is added to both divisors: the union, and the squared diagonal.

    Returns:
        `[...]`, or one number.

    >>> distance_box_iou_loss(torch.tensor([[1.0, 1, 3, 3], [4, 0, 8, 4]]), torch.tensor([0.0, 0, 4, 4]))
    tensor([0.7500, 1.2000])
    """
    return _box_iou_loss(boxes1, boxes2, reduction, iou_variants.DISTANCE, eps, 0.0)


def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """`1 - CIoU` of each box with its partner (Zheng et al. 2020, arXiv:1911.08287).

    See `complete_box_iou`. Empty boxes give a finite loss, and a box that is not finite gives NaN.

    Args:
        boxes1: `[...,4]`. Integers count as float32.
        boxes2: `[...,4]`, which broadcasts with `boxes1`. Both take gradients.
        reduction: `none`, `mean` or `sum`. The mean of no boxes is 0.
        eps: In 0..1. It is added to the divisor of `alpha`. The other two always get 1e-7, as in torchvision.

    Returns:
        `[...]`, or one number.

    >>> complete_box_iou_loss(torch.tensor([[-1.0, 0, 1, 0], [0, -2, 0, 2]]), torch.tensor([-2.0, 0, 2, 0]))
    tensor([1.0000, 1.5000])
    """
    return _box_iou_loss(boxes1, boxes2, reduction, iou_variants.COMPLETE, 1e-7, eps)
