"""Exact greedy non-maximum suppression, a chunk of boxes at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastdet.ops.core.geometry import paired_iou

# Large enough to amortise PyTorch's cost per call, small enough to keep memory linear and stop early.
CHUNK = 256


def suppress(
    boxes: Tensor,
    groups: Tensor,
    alive: Tensor,
    iou_threshold: float,
    limit: int,
    overlap: Callable[[Tensor, Tensor], Tensor] = paired_iou,
) -> Tensor:
    """Which of the `alive` rows of `boxes [B,N,4]`, sorted best first, are among the first `limit` to survive."""

    def conflicts(others: Tensor, other_groups: Tensor, chunk: slice) -> Tensor:
        same_group = other_groups[:, :, None] == groups[:, None, chunk]
        return same_group & (overlap(others[:, :, None], boxes[:, None, chunk]) > iou_threshold)

    kept = torch.zeros_like(alive)
    for start in range(0, boxes.shape[1], CHUNK):
        chunk = slice(start, start + CHUNK)
        counts = kept.sum(1)
        if not (alive[:, start:].any(1) & (counts < limit)).any():
            break
        earlier = first_true(kept[:, :start], int(counts.max()))
        overlaps = conflicts(gather_boxes(boxes, earlier), groups.gather(1, earlier), chunk)
        free = alive[:, chunk] & ~(overlaps & kept.gather(1, earlier)[:, :, None]).any(1)
        # Each pass decides at least one more box, and the fixed point is the greedy answer.
        beats = conflicts(boxes[:, chunk], groups[:, chunk], chunk).triu(1)
        survivors = free
        while not torch.equal(survivors, updated := free & ~(beats & survivors[:, :, None]).any(1)):
            survivors = updated
        kept[:, chunk] = survivors & (counts[:, None] + survivors.cumsum(1) <= limit)
    return kept


def first_true(mask: Tensor, count: int) -> Tensor:
    """The first `count` positions along each row when its true ones are listed, in order, before its false ones."""
    return torch.argsort(~mask, dim=1, stable=True)[:, :count]


def gather_boxes(boxes: Tensor, rows: Tensor) -> Tensor:
    return boxes.gather(1, rows[:, :, None].expand(-1, -1, boxes.shape[2]))


def nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    iou_threshold: float,
    overlap: Callable[[Tensor, Tensor], Tensor] = paired_iou,
) -> Tensor:
    order = scores.argsort(descending=True, stable=True)
    alive = (boxes.isfinite().all(1) & ~scores.isnan())[order]
    groups = torch.zeros_like(order) if groups is None else groups[order]
    return order[suppress(boxes[order][None], groups[None], alive[None], iou_threshold, len(order), overlap)[0]]
