"""Padded ground truth, and which truth each prior learns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdet.ops.core.checks import (
    LABELS,
    box_shape,
    check_beside,
    check_device,
    check_truths,
    compute_dtype,
    number,
    promote,
)
from fastdet.ops.core.dispatch import Operator
from fastdet.ops.core.vmap import Batched

__all__ = ["match_priors", "pad_targets"]


def _prepare(priors: Tensor, boxes: Tensor, labels: Tensor, iou_threshold: float) -> tuple[Any, ...]:
    box_shape("priors", priors, ("P",))
    check_truths(boxes, labels, priors)
    priors, boxes = promote(priors, boxes)
    return priors, boxes, labels, number("iou_threshold", iou_threshold, 0, 1)


_match_priors = Operator(
    __name__,
    "match_priors(Tensor priors, Tensor boxes, Tensor labels, float iou_threshold) -> Tensor",
    _prepare,
    fake=lambda priors, boxes, labels, iou_threshold: labels.new_empty((labels.shape[0], priors.shape[0])),
    batched=Batched(("boxes", "labels")),
)


def pad_targets(list_of_boxes: Sequence[Tensor], list_of_labels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins the images' ground truth into the padded pair that the operators take.

    Args:
        list_of_boxes: `[n,4]` for each image.
        list_of_labels: int64 `[n]` for each image.

    Returns:
        `boxes [B,G,4]`, padded with 0, and `labels [B,G]`, padded with -1.

    Raises:
        ValueError: If the lists, or an image's boxes and labels, differ in length.

    >>> pad_targets([torch.ones(2, 4), torch.ones(0, 4)], [torch.tensor([3, 1]), torch.tensor([])])[1]
    tensor([[ 3,  1],
            [-1, -1]])
    """
    if len(list_of_boxes) != len(list_of_labels):
        raise ValueError(
            f"list_of_labels must have {len(list_of_boxes)} images as the boxes, got {len(list_of_labels)}"
        )
    if len(list_of_boxes) == 0:
        return torch.zeros(0, 0, 4), torch.zeros(0, 0, dtype=torch.int64)
    first = list_of_boxes[0]
    all_boxes, all_labels = [], []
    for index, (boxes, labels) in enumerate(zip(list_of_boxes, list_of_labels, strict=True)):
        # `torch.tensor([])`, the usual way to say "no objects", is float32 and has one dimension.
        if isinstance(boxes, Tensor) and isinstance(labels, Tensor) and boxes.numel() == labels.numel() == 0:
            boxes, labels = boxes.reshape(0, 4), labels.reshape(0).long()
        shape = box_shape(f"list_of_boxes[{index}]", boxes, ("n",))
        check_device(f"list_of_boxes[{index}]", boxes, first)
        check_beside(f"list_of_labels[{index}]", labels, (shape[0],), first, LABELS)
        all_boxes.append(boxes)
        all_labels.append(labels)
    dtype = compute_dtype(*all_boxes)
    return (
        pad_sequence([boxes.to(dtype) for boxes in all_boxes], batch_first=True),
        pad_sequence(all_labels, batch_first=True, padding_value=-1),
    )


def match_priors(priors: Tensor, boxes: Tensor, labels: Tensor, iou_threshold: float = 0.5) -> Tensor:
    """SSD's matching (Liu et al. 2016, arXiv:1512.02325): which truth each prior learns.

    First each truth owns a prior: pairs of an unmatched truth and a free prior are taken by falling IoU above 0 (ties:
    lower truth, then lower prior). Then each other prior takes its best truth if their IoU is at least the threshold.
    In the example both truths like prior 0 best. Truth 0 fits it better, so truth 1 gets prior 1, at an IoU of 0.09.

    Args:
        priors: `[P,4]`, as `cx, cy, w, h`.
        boxes: `[B,G,4]`. Truths that are empty, inverted or not finite are ignored.
        labels: int64 `[B,G]`, with -1 for padding.
        iou_threshold: The least IoU at which a prior that no truth owns is matched.

    Returns:
        int64 `[B,P]`, with the truth's column in `boxes`, or -1.

    >>> priors = torch.tensor([[5.0, 5, 10, 10], [9, 5, 10, 10], [55, 55, 10, 10]])
    >>> match_priors(priors, torch.tensor([[[0.0, 0, 10, 10], [1, 1, 6, 6]]]), torch.tensor([[0, 0]]))
    tensor([[ 0,  1, -1]])
    """
    matches: Tensor = _match_priors.call(priors, boxes, labels, iou_threshold)
    return matches
