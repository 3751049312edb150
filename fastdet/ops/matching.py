"""Padded ground truth, and which truth each prior learns."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdet.ops._checks import LABELS, box_shape, check_beside, check_truths, compute_dtype, constant, number
from fastdet.ops._dispatch import define

_match_priors = define(
    "match_priors(Tensor priors, Tensor boxes, Tensor labels, float iou_threshold) -> Tensor",
    lambda priors, boxes, labels, iou_threshold: labels.new_empty((labels.shape[0], priors.shape[0])),
)


def pad_targets(list_of_boxes: Sequence[Tensor], list_of_labels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each image's `[n,4]` boxes and `[n]` labels as `boxes [B,G,4]` and `labels [B,G]`, padded with 0 and -1.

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
        shape = box_shape(f"list_of_boxes[{index}]", boxes, "n")
        check_beside(f"list_of_boxes[{index}]", boxes, shape, first)
        check_beside(f"list_of_labels[{index}]", labels, (shape[0],), first, LABELS)
        all_boxes.append(boxes)
        all_labels.append(labels)
    dtype = compute_dtype(*all_boxes)
    return (
        pad_sequence([boxes.to(dtype) for boxes in all_boxes], batch_first=True),
        pad_sequence(all_labels, batch_first=True, padding_value=-1),
    )


def match_priors(priors: Tensor, boxes: Tensor, labels: Tensor, iou_threshold: float = 0.5) -> Tensor:
    """For each image and each of `priors [P,4]`, the column in `boxes [B,G,4]` of the truth that it learns, or -1.

    First each truth owns a prior: pairs of an unmatched truth and a free prior are taken by falling IoU above 0 (ties:
    lower truth, then lower prior). Then each other prior takes its best truth if their IoU is at least the threshold.
    Padding, and truths that are empty, inverted or not finite, are ignored.

    >>> priors = torch.tensor([[5.0, 5, 10, 10], [9, 5, 10, 10], [55, 55, 10, 10]])
    >>> match_priors(priors, torch.tensor([[[0.0, 0, 10, 10], [1, 1, 6, 6]]]), torch.tensor([[0, 0]]))
    tensor([[ 0,  1, -1]])
    """
    box_shape("priors", priors, "P")
    check_truths(boxes, labels, priors)
    dtype = compute_dtype(priors, boxes)
    threshold = number("iou_threshold", iou_threshold, 0, 1)
    matches: Tensor = _match_priors(constant(priors, dtype), constant(boxes, dtype), labels.contiguous(), threshold)
    return matches
