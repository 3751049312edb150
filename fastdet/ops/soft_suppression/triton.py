"""Soft-NMS, in rounds that each keep many boxes at once.

Scores only fall. So a box that outscores every undecided box which could lower it already has its final score. A round
keeps all such boxes, and then lowers the others' scores by them.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import area, divide, iou, load_box
from fastdet.ops.core.triton.launch import blocks, device_function, kernel

BOXES, OTHERS = tl.constexpr(32), tl.constexpr(128)
GONE = tl.constexpr(-1)  # in `current` for a decided box, and in `finals` for any that is not kept
ROUNDS_PER_WAIT = 4  # a round with nothing left to decide costs less than asking


@device_function
def _effective_ious(inputs: tl.tuple, row: tl.tensor, other: tl.tensor, least_iou: tl.tensor) -> tl.tensor:
    """Of the rows with the others, or 0 where they do not lower each other's scores. Past the end, rows repeat."""
    boxes, groups, count = inputs
    row, other = tl.minimum(row, count - 1).to(tl.int64)[:, None], tl.minimum(other, count - 1).to(tl.int64)[None, :]
    box, other_box = load_box(boxes + row * 4, True), load_box(boxes + other * 4, True)
    overlap = iou(box, area(box), other_box, area(other_box))
    counts = overlap >= tl.full((), least_iou, overlap.dtype)
    if groups is not None:
        counts &= tl.load(groups + row) == tl.load(groups + other)
    return tl.where(counts, overlap, 0.0)


@device_function
def _row_products(values: tl.tensor) -> tl.tensor:
    if values.shape[1] == 1:
        return tl.reshape(values, (values.shape[0],))
    else:
        even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        return _row_products(even * odd)


@kernel(warps=4)
def _choose_local_best(
    boxes: tl.tensor, groups: tl.tensor, current: tl.tensor, chosen: tl.tensor, count: tl.int32, least_iou: tl.float64
) -> None:
    row = tl.program_id(0) * BOXES + tl.arange(0, BOXES)
    score = tl.load(current + row, row < count, GONE)
    beaten = tl.full((BOXES, OTHERS), 0, tl.int32)
    start = 0
    end = tl.where(tl.max(score, 0) == GONE, 0, count)
    while start < end:
        other = start + tl.arange(0, OTHERS)
        other_score = tl.load(current + other, other < count, GONE)[None, :]
        ahead = (other_score > score[:, None]) | ((other_score == score[:, None]) & (other[None, :] < row[:, None]))
        beaten |= (ahead & (_effective_ious((boxes, groups, count), row, other, least_iou) > 0)).to(tl.int32)
        start += OTHERS
    tl.store(chosen + row, (score != GONE) & (tl.max(beaten, 1) == 0), row < count)


@kernel(warps=4)
def _lower_scores(
    boxes: tl.tensor,
    groups: tl.tensor,
    current: tl.tensor,
    chosen: tl.tensor,
    finals: tl.tensor,
    count: tl.int32,
    gaussian: tl.int32,
    sigma: tl.float64,
    least_iou: tl.float64,
    score_threshold: tl.float64,
) -> None:
    row = tl.program_id(0) * BOXES + tl.arange(0, BOXES)
    score = tl.load(current + row, row < count, GONE)
    is_chosen = tl.load(chosen + row, row < count, 0) != 0
    waiting = (score != GONE) & (is_chosen == 0)
    weights = tl.full((BOXES, OTHERS), 1, score.dtype)
    start = 0
    end = tl.where(tl.max(waiting.to(tl.int32), 0) == 0, 0, count)
    while start < end:
        other = start + tl.arange(0, OTHERS)
        overlap = _effective_ious((boxes, groups, count), row, other, least_iou)
        overlap = tl.where(tl.load(chosen + other, other < count, 0)[None, :] != 0, overlap, 0.0)
        if gaussian:
            # A dividend of 0 would send the GPU down its slow path for division.
            exponent = divide(tl.where(overlap > 0, -(overlap * overlap), 1.0), tl.full((), sigma, score.dtype))
            weights *= tl.where(overlap > 0, tl.exp(exponent), 1.0)
        else:
            weights *= 1 - overlap
        start += OTHERS
    lowered = score * _row_products(weights)
    stays = waiting & (lowered >= tl.full((), score_threshold, score.dtype))
    tl.debug_barrier()
    tl.store(finals + row, score, is_chosen)
    tl.store(current + row, tl.where(stays, lowered, GONE), row < count)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    gaussian: bool,
    sigma: float,
    iou_threshold: float,
    score_threshold: float,
) -> tuple[Tensor, Tensor]:
    boxes, groups = boxes.contiguous(), None if groups is None else groups.contiguous()
    count, least_iou = len(scores), 0.0 if gaussian else iou_threshold
    current = scores.detach().where((scores >= score_threshold) & boxes.isfinite().all(1), GONE.value).contiguous()
    finals, chosen = torch.full_like(current, GONE.value), torch.empty_like(current, dtype=torch.int8)
    settings = int(gaussian), sigma, least_iou, score_threshold
    for _ in range(0, count, ROUNDS_PER_WAIT):  # each round keeps at least one box
        for _ in range(ROUNDS_PER_WAIT):
            _choose_local_best(blocks(count, BOXES), (boxes, groups, current, chosen), count, least_iou)
            _lower_scores(blocks(count, BOXES), (boxes, groups, current, chosen, finals), count, *settings)
        if current.max() == GONE.value:
            break
    ranked, order = finals.sort(descending=True, stable=True)
    kept = int((finals != GONE.value).sum())
    return order[:kept], ranked[:kept]
