"""The IoU and its variants for all pairs, and their gradients."""

from torch import Tensor

from fastdet.ops.core.geometry import paired_iou
from fastdet.ops.core.iou_variants import PLAIN, Epsilons, IouPair


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return paired_iou(boxes1.unsqueeze(-2), boxes2.unsqueeze(-3))


def _all_pairs(boxes1: Tensor, boxes2: Tensor, kind: int, eps: float) -> IouPair:
    return IouPair(kind, boxes1.unsqueeze(-2), boxes2.unsqueeze(-3), Epsilons(of_hull=eps, of_alpha=eps))


def box_iou_variant(boxes1: Tensor, boxes2: Tensor, kind: int, eps: float) -> Tensor:
    return _all_pairs(boxes1, boxes2, kind, eps).value


def _point_unless_finite(boxes: Tensor) -> Tensor:
    """The plain IoU is 0 for a box whose area is not finite, as it is for a point."""
    return boxes.where((boxes[..., 2:] - boxes[..., :2]).prod(-1, keepdim=True).isfinite(), 0)


def box_iou_backward(upstream: Tensor, boxes1: Tensor, boxes2: Tensor, kind: int, eps: float) -> tuple[Tensor, Tensor]:
    if kind == PLAIN:
        boxes1, boxes2 = _point_unless_finite(boxes1), _point_unless_finite(boxes2)
    return (
        _all_pairs(boxes1, boxes2, kind, eps).gradient(upstream).sum(-2),
        _all_pairs(boxes2, boxes1, kind, eps).gradient(upstream.mT).sum(-2),
    )
