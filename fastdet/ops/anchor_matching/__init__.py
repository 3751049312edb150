"""Matching anchors to truths by two IoU thresholds."""

from typing import Any

from torch import Tensor

from fastdet.ops.core.checks import box_shape, check_truths, number, promote
from fastdet.ops.core.dispatch import Operator
from fastdet.ops.core.vmap import Batched

__all__ = ["match_anchors"]


def _prepare(anchors: Tensor, boxes: Tensor, labels: Tensor, high: float, low: float, rescue: bool) -> tuple[Any, ...]:
    box_shape("anchors", anchors, ("A",))
    check_truths(boxes, labels, anchors)
    high, low = number("high", high, 0, 1), number("low", low, 0, 1)
    if low > high:
        raise ValueError(f"low must be at most high ({high}), got {low}")
    return *promote(anchors, boxes), labels, high, low, rescue


_match_anchors = Operator(
    __name__,
    "match_anchors(Tensor anchors, Tensor boxes, Tensor labels, float high, float low, bool rescue) -> Tensor",
    _prepare,
    fake=lambda anchors, boxes, labels, *_: labels.new_empty((labels.shape[0], anchors.shape[0])),
    batched=Batched(("boxes", "labels")),
)


def match_anchors(
    anchors: Tensor, boxes: Tensor, labels: Tensor, high: float = 0.5, low: float = 0.4, rescue: bool = True
) -> Tensor:
    """The matcher of Faster R-CNN (Ren et al. 2015, arXiv:1506.01497) and RetinaNet: which truth each anchor learns.

    Each anchor finds its truth of highest IoU. In the example the four anchors' IoUs are 1, 0.43, 0.25 and 0. The first
    is matched and the second ignored. The third is too low, but is rescued because truth 1 has no better anchor.

    Args:
        anchors: `[A,4]`, as corners.
        boxes: `[B,G,4]`. Truths that are empty, inverted or not finite are ignored.
        labels: int64 `[B,G]`, with -1 for padding.
        high: An anchor whose IoU is at least this gets its truth.
        low: One below this is background. Those in between are ignored.
        rescue: Every anchor that ties for a truth's highest IoU, if that is above 0, is matched too. It gets its own
            best truth, which need not be the one that rescued it.

    Returns:
        int64 `[B,A]`, with the truth's column in `boxes`, -1 for background, or -2 for ignored.

    >>> anchors = torch.tensor([[0.0, 0, 10, 10], [4, 0, 14, 10], [50, 50, 60, 60], [80, 80, 90, 90]])
    >>> match_anchors(anchors, torch.tensor([[[0.0, 0, 10, 10], [50, 50, 55, 55]]]), torch.tensor([[0, 0]]))
    tensor([[ 0, -2,  1, -1]])
    """
    matches: Tensor = _match_anchors.call(anchors, boxes, labels, high, low, bool(rescue))
    return matches
