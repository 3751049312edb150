"""Matching by thresholds, without an IoU matrix.

One warp takes a block of an image's anchors, and meets only the truths that touch its hull. For the rescue, an earlier
launch of the same walk finds each truth's highest IoU, with an integer maximum.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.anchor_matching import reference
from fastdet.ops.core.triton.box_math import area, iou, is_object, load_box, load_strided_rows, nan_unless_finite
from fastdet.ops.core.triton.launch import blocks, device_function, image_and_block, kernel
from fastdet.ops.core.triton.strides import Strided

BACKGROUND, IGNORED = tl.constexpr(reference.BACKGROUND), tl.constexpr(reference.IGNORED)
ANCHORS, TRUTHS = tl.constexpr(128), tl.constexpr(32)


@device_function
def _hull(box: tl.tuple, usable: tl.tensor) -> tl.tuple:
    return (
        tl.min(tl.where(usable, box[0], float("inf")), 0),
        tl.min(tl.where(usable, box[1], float("inf")), 0),
        tl.max(tl.where(usable, box[2], float("-inf")), 0),
        tl.max(tl.where(usable, box[3], float("-inf")), 0),
    )


@device_function
def _walk(arrays: tl.tuple, anchor_count: tl.tensor, truth_count: tl.tensor, finds_highest: tl.constexpr) -> tl.tuple:
    """Each anchor's highest IoU, its truth or -1, and whether it is rescued. `highest` is None without the rescue."""
    anchors, boxes, labels, highest = arrays
    dtype: tl.constexpr = boxes.dtype.element_ty
    image, index = image_and_block(tl.program_id(0), anchor_count, ANCHORS)
    anchor = load_strided_rows(anchors, image * 0, index, anchor_count, index < anchor_count, dtype)
    anchor_area = tl.where(index < anchor_count, area(anchor), float("nan"))
    hull = _hull(anchor, (index < anchor_count) & (nan_unless_finite(anchor) == 0))
    boxes += image * truth_count * 4
    best_iou, best_truth = tl.full((ANCHORS,), 0, dtype), tl.full((ANCHORS,), -1, tl.int32)
    rescued = best_truth > 0
    first_object = truth_count
    start = 0
    while start < truth_count:
        column = start + tl.arange(0, TRUTHS)
        box = load_box(boxes + column.to(tl.int64) * 4, column < truth_count)
        counts = is_object(box, tl.load(labels + image * truth_count + column, column < truth_count, -1))
        first_object = tl.minimum(first_object, tl.min(tl.where(counts, column, truth_count), 0))
        touches = (box[0] < hull[2]) & (box[1] < hull[3]) & (box[2] > hull[0]) & (box[3] > hull[1])
        near = tl.where(counts & touches, column, truth_count)
        truth = tl.min(near, 0)
        while truth < truth_count:
            own = load_box(boxes + truth.to(tl.int64) * 4, True)
            overlap = iou(own, area(own), anchor, anchor_area)
            best_truth = tl.where(overlap > best_iou, truth, best_truth)
            best_iou = tl.maximum(overlap, best_iou)
            if highest is not None:
                # The bits of an IoU sort as it does.
                bits = overlap.to(highest.dtype.element_ty, bitcast=True)
                if finds_highest:
                    tl.atomic_max(highest + image * truth_count + truth, tl.max(bits, 0), sem="relaxed")
                else:
                    rescued |= (bits > 0) & (bits == tl.load(highest + image * truth_count + truth))
            near = tl.where(near == truth, truth_count, near)
            truth = tl.min(near, 0)
        start += TRUTHS
    # An anchor that overlaps nothing has the first object, which a threshold of 0 accepts.
    return best_iou, tl.where((best_truth < 0) & (first_object < truth_count), first_object, best_truth), rescued


@kernel(warps=1)
def _find_highest_ious(
    anchors: Strided,
    boxes: tl.tensor,
    labels: tl.tensor,
    highest: tl.tensor,
    anchor_count: tl.int32,
    truth_count: tl.int32,
) -> None:
    _walk((anchors, boxes, labels, highest), anchor_count, truth_count, True)


@kernel(warps=1)
def _match_by_thresholds(
    anchors: Strided,
    boxes: tl.tensor,
    labels: tl.tensor,
    highest: tl.tensor,
    matches: tl.tensor,
    anchor_count: tl.int32,
    truth_count: tl.int32,
    high: tl.float64,
    low: tl.float64,
) -> None:
    overlap, truth, rescued = _walk((anchors, boxes, labels, highest), anchor_count, truth_count, False)
    unmatched = tl.where((overlap >= tl.full((), low, overlap.dtype)) & (truth >= 0), IGNORED, BACKGROUND)
    match = tl.where(rescued | (overlap >= tl.full((), high, overlap.dtype)), truth, unmatched)
    image, index = image_and_block(tl.program_id(0), anchor_count, ANCHORS)
    tl.store(matches + image * anchor_count + index, match, index < anchor_count)


def match_anchors(anchors: Tensor, boxes: Tensor, labels: Tensor, high: float, low: float, rescue: bool) -> Tensor:
    (batch, truth_count), anchor_count = labels.shape, anchors.shape[0]
    programs, highest = batch * blocks(anchor_count, ANCHORS), None
    if rescue:
        highest = labels.new_zeros(labels.shape, dtype=torch.int64 if boxes.dtype is torch.float64 else torch.int32)
        _find_highest_ious(programs, (anchors, boxes, labels, highest), anchor_count, truth_count)
    matches = labels.new_empty((batch, anchor_count))
    _match_by_thresholds(programs, (anchors, boxes, labels, highest, matches), anchor_count, truth_count, high, low)
    return matches
