"""Exact greedy non-maximum suppression in linear memory.

Boxes are taken best first, a chunk at a time. One launch spreads two jobs over the GPU: testing the chunk against
the boxes kept so far, and against itself, as a bit matrix. Then a single program holds that matrix in registers, finds
the survivors and appends them to the kept boxes. The host waits once, for the final count.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import (
    area,
    finite_area,
    intersection_area,
    iou,
    load_box,
    load_rows,
    nan_unless_finite,
    store_rows,
)
from fastdet.ops.core.triton.launch import blocks, device_function, kernel
from fastdet.ops.core.triton.ranking import rank_by_counting, rank_key

# The largest bit matrix that fits the registers of one multiprocessor.
CHUNK = tl.constexpr(1024)
WORD_BITS = tl.constexpr(32)
WORDS = tl.constexpr(32)
# The int32 workspace holds the bit matrix [WORDS, CHUNK], a flag for each suppressed box, and the kept count.
FLAGS = tl.constexpr(32 * 1024)
KEPT_COUNT = tl.constexpr(33 * 1024)
MATRIX_COLUMNS = tl.constexpr(128)
# Four boxes a thread, so that each kept box that it loads serves four pairs.
SCREENED = tl.constexpr(512)
SCREEN_BLOCK = tl.constexpr(8)
# The kept boxes are split among enough programs to fill a large GPU, if each then gets this many.
MOST_SPLITS = 256
LEAST_SPLIT = tl.constexpr(32)
# Up to this many boxes, one launch that counts ranks is faster than `torch.sort`.
MOST_COUNTED = 4096
RANKED, RANK_BLOCK = tl.constexpr(32), tl.constexpr(256)

# The division-free test is trusted outside this relative margin, which is over ten times its rounding error, and only
# for thresholds and areas far from underflow and overflow.
MARGIN = tl.constexpr(1e-5)
LEAST_THRESHOLD = tl.constexpr(1e-3)
LEAST_AREA, MOST_AREA = tl.constexpr(1e-30), tl.constexpr(1e30)


@device_function
def max_over_kept(
    measure: tl.constexpr, box: tl.tuple, group: tl.tensor, kept: tl.tuple, setting: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """For each box, the highest `measure` against the kept boxes of its group, or 0 if that is more."""
    kept_boxes, kept_groups, start, end = kept
    across = (box[0][None, :], box[1][None, :], box[2][None, :], box[3][None, :])
    highest = tl.full((block, box[0].shape[0]), 0, box[0].dtype)
    while start < end:
        # Repeating the last box changes nothing, and needs no mask.
        index = tl.minimum(start + tl.arange(0, block), end - 1).to(tl.int64)[:, None]
        value = measure(across, load_box(kept_boxes + index * 4, True), setting)
        higher = value > highest  # never for the NaN that an overflowing side can give
        if kept_groups is not None:
            higher &= tl.load(kept_groups + index) == group[None, :]
        highest = tl.where(higher, value, highest)
        start += block
    return tl.max(highest, 0)


@device_function
def _excess(box: tl.tuple, other: tl.tuple, scale: tl.tensor) -> tl.tensor:
    return intersection_area(box, other) - scale * finite_area(other)


@device_function
def _exact_iou(box: tl.tuple, other: tl.tuple, _setting: tl.tensor) -> tl.tensor:
    return iou(box, area(box), other, area(other))


@device_function
def suppressed_by_kept(
    box: tl.tuple, group: tl.tensor, alive: tl.tensor, kept: tl.tuple, threshold: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """Which living boxes overlap a kept one of their group. `kept` is their boxes, groups or None, start and end.

    An IoU is above `t` when `intersection - s * other area > s * own area`, with `s = t / (1 + t)`. That needs no
    division. Only if rounding could decide the outcome for some box is the exact IoU computed.
    """
    scale = (threshold.to(tl.float64) / (1 + threshold.to(tl.float64))).to(threshold.dtype)
    own_area = area(box)
    excess = max_over_kept(_excess, box, group, kept, scale, block) - scale * own_area
    most_area = tl.where(threshold >= LEAST_THRESHOLD, MOST_AREA, 0.0)
    certain = (own_area >= LEAST_AREA) & (own_area <= most_area) & (tl.abs(excess) > own_area * MARGIN)
    testable = alive & (own_area > 0)
    suppressed = excess > 0
    if tl.max(tl.where(certain, 0, testable.to(tl.int32)), 0) != 0:
        suppressed = max_over_kept(_exact_iou, box, group, kept, threshold, block // 4) > threshold
    return testable & suppressed


@device_function
def _read_scores(source: tl.tuple, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return rank_key(tl.load(source[0] + index, mask)), index, mask


@kernel(warps=8)
def _order_by_score(scores: tl.tensor, order: tl.tensor, count: tl.int32) -> None:
    index = tl.program_id(0) * RANKED + tl.arange(0, RANKED)
    key, position, mask = _read_scores((scores,), index, index < count)
    tl.store(order + rank_by_counting(_read_scores, (scores,), count, key, position, RANK_BLOCK), index, mask)


@device_function
def _load_ranked(inputs: tl.tuple, rank: tl.tensor) -> tl.tuple:
    """The boxes and groups at these places in the chunk. Past its end the boxes are empty."""
    boxes, groups, order, size = inputs
    row = tl.load(order + rank, rank < size, 0)
    group = row
    if groups is not None:
        group = tl.load(groups + row)
    return load_box(boxes + row * 4, rank < size), group


@kernel(warps=4, registers=128)
def _compare_chunk(
    boxes: tl.tensor,
    groups: tl.tensor,
    order: tl.tensor,
    kept_boxes: tl.tensor,
    kept_groups: tl.tensor,
    workspace: tl.tensor,
    start: tl.int32,
    size: tl.int32,
    splits: tl.int32,
    iou_threshold: tl.float64,
) -> None:
    threshold = tl.full((), iou_threshold, boxes.dtype.element_ty)
    inputs = (boxes, groups, order + start, size)
    screening = (size + (SCREENED - 1)) // SCREENED * splits
    if tl.program_id(0) < screening:
        kept_count = tl.load(workspace + KEPT_COUNT)
        length = tl.maximum((kept_count + splits - 1) // splits, LEAST_SPLIT)
        first = tl.program_id(0) % splits * length
        if first < kept_count:
            place = tl.program_id(0) // splits * SCREENED + tl.arange(0, SCREENED)
            screened, screened_group = _load_ranked(inputs, place)
            kept = (kept_boxes, kept_groups, first, tl.minimum(first + length, kept_count))
            suppressed = suppressed_by_kept(screened, screened_group, place < size, kept, threshold, SCREEN_BLOCK)
            tl.store(workspace + FLAGS + place, 1, suppressed)
    else:
        words = (size + (WORD_BITS - 1)) // WORD_BITS
        word, left = (tl.program_id(0) - screening) % words, (tl.program_id(0) - screening) // words * MATRIX_COLUMNS
        if word * WORD_BITS < left + MATRIX_COLUMNS:
            bit, rank = tl.arange(0, WORD_BITS)[:, None], left + tl.arange(0, MATRIX_COLUMNS)
            box, group = _load_ranked(inputs, rank[None, :])
            other, other_group = _load_ranked(inputs, word * WORD_BITS + bit)
            suppresses = (word * WORD_BITS + bit < rank[None, :]) & (
                iou(box, area(box), other, area(other)) > threshold
            )
            if groups is not None:
                suppresses &= group == other_group
            tl.store(workspace + word * CHUNK + rank, tl.sum(suppresses.to(tl.int32) << bit, 0))


@device_function
def _pack(flags: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(flags.to(tl.int32), (WORDS, WORD_BITS)) << tl.arange(0, WORD_BITS)[None, :], 1)


@kernel(warps=8)
def _resolve_chunk(
    boxes: tl.tensor,
    scores: tl.tensor,
    groups: tl.tensor,
    order: tl.tensor,
    kept_rows: tl.tensor,
    kept_boxes: tl.tensor,
    kept_groups: tl.tensor,
    workspace: tl.tensor,
    start: tl.int32,
    size: tl.int32,
) -> None:
    rank = tl.arange(0, CHUNK)
    row = tl.load(order + start + rank, rank < size, 0)
    box, score = load_rows(boxes, row, rank < size, boxes.dtype.element_ty), tl.load(scores + row)
    kept_count = tl.load(workspace + KEPT_COUNT, start > 0, 0)
    unsuppressed = tl.load(workspace + FLAGS + rank, start > 0, 0) == 0
    free = (rank < size) & unsuppressed & (nan_unless_finite(box) == 0) & (score == score)
    # Only the words on or above the diagonal were written.
    word, quad = tl.arange(0, WORDS)[:, None], rank[None, :] // 4 * 4
    matrix = tl.load(workspace + word * CHUNK + rank[None, :], (word * WORD_BITS <= quad) & (quad < size), 0)

    # Each pass decides at least one more box, and the fixed point is the greedy answer.
    survivors, packed = free, _pack(free)
    changed = 1
    while changed != 0:
        survivors = free & (tl.max((matrix & packed[:, None]).to(tl.uint32, bitcast=True), 0) == 0)
        previous = packed
        packed = _pack(survivors)
        changed = tl.max((packed != previous).to(tl.int32), 0)

    place = kept_count + tl.cumsum(survivors.to(tl.int32), 0) - 1
    tl.store(kept_rows + place, row, survivors)
    store_rows(kept_boxes, place, box, survivors)
    if groups is not None:
        tl.store(kept_groups + place, tl.load(groups + row), survivors)
    tl.debug_barrier()
    tl.store(workspace + FLAGS + rank, 0)
    tl.store(workspace + KEPT_COUNT, tl.max(place, 0) + 1)


def _best_first(scores: Tensor, count: int) -> Tensor:
    if count > MOST_COUNTED:
        return scores.argsort(descending=True, stable=True)
    order = scores.new_empty(count, dtype=torch.int64)
    _order_by_score(blocks(count, RANKED), (scores, order), count)
    return order


class Progress(NamedTuple):
    """What comparing a chunk reads, and the workspace in which it leaves the bit matrix and the flags."""

    boxes: Tensor
    groups: Tensor | None
    order: Tensor
    kept_rows: Tensor
    kept_boxes: Tensor
    kept_groups: Tensor | None
    workspace: Tensor


def suppress_in_chunks(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, compare: Callable[[Progress, int, int], None]
) -> Tensor:
    """`compare` is also given each chunk's start and size."""
    count = scores.shape[0]
    # Every chunk would copy them anew.
    boxes, scores, groups = boxes.contiguous(), scores.contiguous(), None if groups is None else groups.contiguous()
    order = _best_first(scores, count)
    if count == 0:
        return order
    kept_rows, kept_boxes = order.new_empty(count), boxes.new_empty((count, 4))
    kept_groups = None if groups is None else groups.new_empty(count)
    workspace = order.new_empty(KEPT_COUNT.value + 1, dtype=torch.int32)
    progress = Progress(boxes, groups, order, kept_rows, kept_boxes, kept_groups, workspace)
    resolved = (boxes, scores, groups, order, kept_rows, kept_boxes, kept_groups, workspace)
    for start in range(0, count, CHUNK.value):
        size = min(count - start, CHUNK.value)
        compare(progress, start, size)
        _resolve_chunk(1, resolved, start, size)
    return kept_rows[: int(workspace[KEPT_COUNT.value])]


def nms(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float) -> Tensor:
    def compare(progress: Progress, start: int, size: int) -> None:
        boxes, groups, order, _, kept_boxes, kept_groups, workspace = progress
        splits = min(blocks(start, LEAST_SPLIT), MOST_SPLITS)
        programs = blocks(size, SCREENED) * splits + blocks(size, WORD_BITS) * blocks(size, MATRIX_COLUMNS)
        tensors = (boxes, groups, order, kept_boxes, kept_groups, workspace)
        _compare_chunk(programs, tensors, start, size, splits, iou_threshold)

    return suppress_in_chunks(boxes, scores, groups, compare)
