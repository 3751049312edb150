"""Rotated box_iou and NMS. One launch turns the boxes into rectangles, so that no pair repeats that work.

NMS is the upright boxes' chunked suppression, run on the hulls with a comparison of its own. Hulls give each box a word
of possible rivals, and it then takes the exact IoU with one after another, so that few threads idle.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import load_box, nan_unless_finite, store_rows
from fastdet.ops.core.triton.launch import blocks, device_function, kernel
from fastdet.ops.rotated.triton_geometry import FIELDS, core, iou, load_rectangle, rectangle
from fastdet.ops.suppression.triton import CHUNK, FLAGS, KEPT_COUNT, WORD_BITS, Progress, suppress_in_chunks

BOXES = tl.constexpr(128)
PAIRS = tl.constexpr(512)
# The kept boxes are split among at most this many programs, a word at a time.
MOST_SPLITS = 128


@kernel(warps=4)
def _measure(boxes: tl.tensor, rectangles: tl.tensor, hulls: tl.tensor, count: tl.int64) -> None:
    row = tl.program_id(0).to(tl.int64) * BOXES + tl.arange(0, BOXES)
    box, degrees = load_box(boxes + row * 5, row < count), tl.load(boxes + row * 5 + 4, row < count, 0.0)
    x, y, width, height = box[0].to(tl.float64), box[1].to(tl.float64), box[2].to(tl.float64), box[3].to(tl.float64)
    measured = rectangle(x, y, width, height, degrees.to(tl.float64))
    for field in tl.static_range(FIELDS):
        tl.store(rectangles + row * FIELDS + field, measured[field], row < count)
    if hulls is not None:
        x1, y1, x2, y2 = core(measured, tl.full((), 0, degrees.dtype))
        store_rows(hulls, row, (x1 + (nan_unless_finite(box) + (degrees - degrees)), y1, x2, y2), row < count)


def _rectangles(boxes: Tensor, hulls: Tensor | None = None) -> Tensor:
    count = boxes.shape[:-1].numel()
    rectangles = boxes.new_empty((count, FIELDS.value), dtype=torch.float64)
    _measure(blocks(count, BOXES), (boxes, rectangles, hulls), count)
    return rectangles


@kernel(warps=8)
def _pairwise_iou(
    first: tl.tensor, second: tl.tensor, result: tl.tensor, pairs: tl.int64, rows: tl.int32, columns: tl.int32
) -> None:
    # Pairs are taken in the result's order, which suits any shape. Only the program's first needs 64-bit division.
    start = tl.program_id(0).to(tl.int64) * PAIRS
    top = start // columns
    size = tl.minimum(pairs - start, PAIRS).to(tl.int32)
    across = (start % columns).to(tl.int32) + tl.minimum(tl.arange(0, PAIRS), size - 1)
    down = across // columns
    image = top // rows + ((top % rows).to(tl.int32) + down) // rows
    values = iou(load_rectangle(first, top + down), load_rectangle(second, image * columns + across % columns))
    tl.store(result + start + tl.arange(0, PAIRS), values.to(result.dtype.element_ty), tl.arange(0, PAIRS) < size)


def rotated_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    rows, columns = boxes1.shape[-2], boxes2.shape[-2]
    result = boxes1.new_empty((*boxes1.shape[:-1], columns))
    if pairs := result.numel():
        _pairwise_iou(blocks(pairs, PAIRS), (_rectangles(boxes1), _rectangles(boxes2), result), pairs, rows, columns)
    return result


@device_function
def _conflicts(inputs: tl.tuple, row: tl.tensor, rivals: tl.tensor, counts: tl.tensor, size: tl.tensor) -> tl.tensor:
    """For each row, a bit for each of the first `counts` rows listed at `rivals` that it overlaps too much.

    `size` rows are listed there, and no count is above that.
    """
    rectangles, hulls, groups, threshold = inputs
    box = load_rectangle(rectangles, row)
    x1, y1, x2, y2 = core(box, threshold)
    bit = tl.arange(0, WORD_BITS)[:, None]
    rival = tl.load(rivals + tl.minimum(bit, size - 1))
    hull = load_box(hulls + rival * 4, True)
    near = (hull[0] <= x2[None, :]) & (x1[None, :] <= hull[2]) & (hull[1] <= y2[None, :]) & (y1[None, :] <= hull[3])
    near &= bit < counts[None, :]
    if groups is not None:
        near &= tl.load(groups + rival) == tl.load(groups + row)[None, :]
    untested = tl.sum(near.to(tl.int32) << bit, 0)
    found = tl.full(row.shape, 0, tl.int32)
    while tl.max((untested != 0).to(tl.int32), 0) != 0:
        lowest = untested & -untested
        # A power of 2 as a float has its bit's number in the exponent.
        index = tl.maximum((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127, 0)
        overlap = iou(load_rectangle(rectangles, tl.load(rivals + index)), box)
        found |= tl.where(overlap.to(threshold.dtype) > threshold, lowest, 0)
        untested ^= lowest
    return found


@kernel(warps=4)
def _compare_chunk(
    rectangles: tl.tensor,
    hulls: tl.tensor,
    groups: tl.tensor,
    order: tl.tensor,
    kept_rows: tl.tensor,
    workspace: tl.tensor,
    start: tl.int32,
    size: tl.int32,
    splits: tl.int32,
    iou_threshold: tl.float64,
) -> None:
    inputs = (rectangles, hulls, groups, tl.full((), iou_threshold, hulls.dtype.element_ty))
    block_count = (size + (BOXES - 1)) // BOXES
    left, job = tl.program_id(0) % block_count * BOXES, tl.program_id(0) // block_count
    rank = left + tl.arange(0, BOXES)
    row = tl.load(order + start + tl.minimum(rank, size - 1))
    if job < splits:
        kept_count = tl.load(workspace + KEPT_COUNT)
        alive = rank < size
        first = job * WORD_BITS
        while first < kept_count:
            listed = kept_count - first
            alive &= _conflicts(inputs, row, kept_rows + first, tl.where(alive, listed, 0), listed) == 0
            first += splits * WORD_BITS
        tl.store(workspace + FLAGS + rank, 1, (rank < size) & ~alive)
    elif (job - splits) * WORD_BITS < left + BOXES:
        lowest = (job - splits) * WORD_BITS
        bits = _conflicts(inputs, row, order + start + lowest, tl.where(rank < size, rank - lowest, 0), size - lowest)
        tl.store(workspace + (job - splits) * CHUNK + rank, bits)


def rotated_nms(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float) -> Tensor:
    hulls = boxes.new_empty((len(boxes), 4))
    rectangles = _rectangles(boxes, hulls)

    def compare(progress: Progress, start: int, size: int) -> None:
        splits = min(blocks(start, WORD_BITS), MOST_SPLITS)
        tensors = (rectangles, hulls, progress.groups, progress.order, progress.kept_rows, progress.workspace)
        programs = blocks(size, BOXES) * (splits + blocks(size, WORD_BITS))
        _compare_chunk(programs, tensors, start, size, splits, iou_threshold)

    return suppress_in_chunks(hulls, scores, groups, compare)
