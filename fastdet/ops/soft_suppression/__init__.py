"""Soft non-maximum suppression."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops.core.checks import number, wrong_type
from fastdet.ops.core.dispatch import Operator
from fastdet.ops.suppression import prepare_nms

__all__ = ["soft_nms"]

_SIGMAS = 1e-30, 1e30  # so that dividing by one is safe in float32


def _prepare(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    gaussian: bool,
    sigma: float,
    iou_threshold: float,
    score_threshold: float,
) -> tuple[Any, ...]:
    *tensors, iou_threshold = prepare_nms(boxes, scores, groups, iou_threshold)
    return (
        *tensors,
        gaussian,
        number("sigma", sigma, *_SIGMAS),
        iou_threshold,
        number("score_threshold", score_threshold, 0),
    )


def _fake(boxes: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size()
    return boxes.new_empty(count, dtype=torch.int64), boxes.new_empty(count)


_soft_nms = Operator(
    __name__,
    "soft_nms(Tensor boxes, Tensor scores, Tensor? groups, bool gaussian, float sigma, float iou_threshold,"
    " float score_threshold) -> (Tensor indices, Tensor scores)",
    _prepare,
    _fake,
)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None = None,
    *,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    score_threshold: float = 0.001,
) -> tuple[Tensor, Tensor]:
    """Soft-NMS (Bodla et al. 2017, arXiv:1704.04503), which lowers the scores of overlapping boxes.

    Again and again, the box with the highest current score is kept with that score, and every other score is multiplied
    by a weight for its IoU with that box. Ties go to the lower index. A row with a NaN score or a coordinate that is
    not finite is never kept and affects no other. Scores that differ only by rounding may come in either order, which
    changes how they lower each other.

    Args:
        boxes: `[N,4]`.
        scores: `[N]`.
        idxs: `[N]`, of any numbers. If given, only boxes with equal ones affect one another.
        method: `gaussian` weights by `exp(-IoU ** 2 / sigma)`. `linear` weights by `1 - IoU` where the IoU is at least
            `iou_threshold`, and otherwise by 1.
        sigma: For `gaussian`.
        iou_threshold: For `linear`.
        score_threshold: At least 0. A box is dropped as soon as its score is strictly below it, at the start too.

    Returns:
        The int64 indices of the kept boxes and their final scores, by falling final score.

    >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [9, 9, 12, 12]])
    >>> soft_nms(boxes, torch.tensor([0.9, 0.8, 0.5]), method="linear")
    (tensor([0, 2, 1]), tensor([0.9000, 0.5000, 0.2000]))
    """
    if method not in ("gaussian", "linear"):
        raise ValueError(f"method must be 'gaussian' or 'linear', got {method!r}")
    if idxs is not None and not isinstance(idxs, (Tensor, torch.fx.Proxy)):
        raise wrong_type("idxs", idxs)
    kept = _soft_nms.call(boxes, scores, idxs, method == "gaussian", sigma, iou_threshold, score_threshold)
    return kept[0], kept[1]
