"""Task-aligned assignment, and around it the loss and its gradient.

One pass over the head's outputs decodes the boxes, and sums the cross-entropy as if there were no objects. After the
assignment, only the positives are corrected and have their boxes scored.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import clamp, divide, join_columns, split_columns
from fastdet.ops.core.triton.iou_variants import COMPLETE, box_gradient, iou_with_partials, measure
from fastdet.ops.core.triton.launch import blocks, device_function, image_and_block, kernel
from fastdet.ops.core.triton.logistic import logistic
from fastdet.ops.core.triton.softmax import COLUMNS, softmax_terms
from fastdet.ops.core.triton.strides import Strided, load_columns, locate_rows
from fastdet.ops.core.triton.sums import TERMS, add_partial_sums, pairwise_sum, store_partial_sums
from fastdet.ops.task_aligned import reference
from fastdet.ops.task_aligned.triton_assignment import CIOU_EPSILON, POINTS, find_positives, target_scores

BIN_MARGIN = tl.constexpr(reference.BIN_MARGIN)
CLASSES = tl.constexpr(16)


@kernel(warps=4)
def _write_targets(
    matches: tl.tensor,
    fits: tl.tensor,
    peaks: tl.tensor,
    targets: tl.tensor,
    point_count: tl.int32,
    truth_count: tl.int32,
    eps: tl.float64,
) -> None:
    image, point = image_and_block(tl.program_id(0), point_count, POINTS)
    mask, row = point < point_count, image * point_count + point
    tl.store(targets + row, target_scores((matches, fits, peaks), image, row, mask, truth_count, eps), mask)


def assign_task_aligned(
    scores: Tensor, predicted: Tensor, points: Tensor, boxes: Tensor, labels: Tensor, *settings: Any
) -> tuple[Tensor, Tensor]:
    rule, (batch, count, _) = reference.Rule(*settings), scores.shape
    found = find_positives(scores, False, predicted, points, boxes, labels, rule)
    targets = points.new_empty((batch, count))
    _write_targets(batch * blocks(count, POINTS), (*found, targets), count, labels.shape[1], rule.eps)
    return found.matches, targets


@device_function
def _sides_of_block(point_count: tl.tensor) -> tl.tuple:
    """The point and the side of each of a program's `4 * POINTS` sides: left, top, right and bottom."""
    _, index = image_and_block(tl.program_id(0), point_count, POINTS)
    sides = tl.arange(0, 4 * POINTS)
    return tl.min(index, 0) + sides // 4, sides % 4


@device_function
def _locate_bins(
    array: Strided, image: tl.tensor, point: tl.tensor, side: tl.tensor, point_count: tl.tensor, bins: tl.tensor
) -> tl.tuple:
    first, step = locate_rows(array, image, point, point_count, 4 * bins)
    return first + side * bins * step, step


@device_function
def _decode(rows: tl.tuple, mask: tl.tensor, bins: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Each side's distance, and with several bins the terms of its softmax."""
    distance = tl.load(rows[0], mask).to(dtype)
    peak, total = distance, distance
    if bins > 1:
        peak, total = softmax_terms(rows, mask, bins, dtype)
        moments = tl.full((mask.shape[0], COLUMNS), 0, dtype)
        start = 0
        while start < bins:
            column = start + tl.arange(0, COLUMNS)[None, :]
            logits = load_columns(rows, column, mask[:, None] & (column < bins)).to(dtype)
            moments += tl.where(column < bins, tl.exp(logits - peak[:, None]) * column.to(dtype), 0.0)
            start += COLUMNS
        distance = divide(pairwise_sum(moments), total)
    return distance, peak, total


@device_function
def _load_weights(weights: tl.tuple, label: tl.tensor, mask: tl.tensor) -> tl.tensor:
    class_weights, is_weighted = weights
    return tl.load(class_weights + label, mask & (is_weighted != 0), 1.0)


@kernel(warps=16)
def _read_head(
    distances: Strided,
    logits: Strided,
    points: tl.tensor,
    strides: tl.tensor,
    class_weights: tl.tensor,
    predicted: tl.tensor,
    background_losses: tl.tensor,
    point_count: tl.int32,
    classes: tl.int32,
    bins: tl.int32,
    is_weighted: tl.int32,
) -> None:
    dtype: tl.constexpr = points.dtype.element_ty
    image, index = image_and_block(tl.program_id(0), point_count, POINTS)
    rows = locate_rows(logits, image, index, point_count, classes)
    sums = tl.full((POINTS, CLASSES), 0, dtype)
    start = 0
    while start < classes:
        label = start + tl.arange(0, CLASSES)[None, :]
        present = (index < point_count)[:, None] & (label < classes)
        softplus = logistic(load_columns(rows, label, present).to(dtype))[2]
        sums += tl.where(present, softplus * _load_weights((class_weights, is_weighted), label, label < classes), 0.0)
        start += CLASSES
    tl.store(background_losses + image * point_count + index, pairwise_sum(sums), index < point_count)

    point, side = _sides_of_block(point_count)
    mask = point < point_count
    distance = _decode(_locate_bins(distances, image, point, side, point_count, bins), mask, bins, dtype)[0]
    offset = tl.where(side < 2, -distance, distance) * tl.load(strides + point, mask)
    edge = tl.load(points + point.to(tl.int64) * 2 + side % 2, mask) + offset
    tl.store(predicted + (image * point_count + point) * 4 + side, edge, mask)


@device_function
def _true_distances(
    geometry: tl.tuple, slot: tl.tensor, point: tl.tensor, side: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    """In strides, and what an L1 error of one stride counts for."""
    points, strides, boxes, image_height, image_width = geometry
    stride = tl.load(strides + point, mask, 1.0)
    offset = tl.load(boxes + slot * 4 + side, mask, 1.0) - tl.load(
        points + point.to(tl.int64) * 2 + side % 2, mask, 0.0
    )
    image_side = tl.where(
        side % 2 == 0, tl.full((), image_width, stride.dtype), tl.full((), image_height, stride.dtype)
    )
    l1_unit = divide(stride, tl.where(image_side > 0, image_side, stride))
    return divide(tl.where(side < 2, -offset, offset), stride), tl.where(image_side > 0, l1_unit, 1.0)


@device_function
def _compare_boxes(got: tl.tensor, wanted: tl.tensor, side: tl.tensor, upstream: tl.tensor) -> tl.tuple:
    """From distances by side: each point's CIoU, and each side's derivative of `upstream` times that."""
    epsilon, sign = tl.full((), CIOU_EPSILON, got.dtype), tl.where(side < 2, -1.0, 1.0).to(got.dtype)
    box = measure(split_columns(tl.reshape(sign * got, (POINTS, 4))), COMPLETE, epsilon)
    truth = measure(split_columns(tl.reshape(sign * wanted, (POINTS, 4))), COMPLETE, epsilon)
    ciou, partials, _ = iou_with_partials(box, truth, COMPLETE, (epsilon, epsilon, epsilon), upstream)
    return ciou, sign * tl.reshape(join_columns(box_gradient(box, partials, COMPLETE)), (4 * POINTS,))


@device_function
def _wanted_shares(wanted: tl.tensor, column: tl.tensor, bins: tl.tensor) -> tl.tensor:
    """A tent around the true distance, which is 0 at all but its two nearest bins."""
    last = tl.full((), bins - 1, tl.int32).to(wanted.dtype) - tl.full((), BIN_MARGIN, wanted.dtype)
    share = 1 - tl.abs(clamp(wanted, 0.0, last)[:, None] - column.to(wanted.dtype))
    return tl.where(share < 0, 0.0, share)


@kernel(warps=16)
def _score_points(
    distances: Strided,
    logits: Strided,
    points: tl.tensor,
    strides: tl.tensor,
    class_weights: tl.tensor,
    boxes: tl.tensor,
    labels: tl.tensor,
    matches: tl.tensor,
    fits: tl.tensor,
    peaks: tl.tensor,
    background_losses: tl.tensor,
    targets: tl.tensor,
    partial_sums: tl.tensor,
    point_count: tl.int32,
    classes: tl.int32,
    bins: tl.int32,
    is_weighted: tl.int32,
    truth_count: tl.int32,
    image_height: tl.float64,
    image_width: tl.float64,
    eps: tl.float64,
) -> None:
    """Write the targets. The partial sums are the three terms and the targets."""
    dtype: tl.constexpr = points.dtype.element_ty
    image, index = image_and_block(tl.program_id(0), point_count, POINTS)
    mask, row = index < point_count, image * point_count + index
    target = target_scores((matches, fits, peaks), image, row, mask, truth_count, eps)
    tl.store(targets + row, target, mask)
    match = tl.load(matches + row, mask, -1)
    positive = match >= 0
    label = tl.load(labels + image * truth_count + match, positive, 0)
    first, step = locate_rows(logits, image, index, point_count, classes)
    logit = tl.load(first + label * step, positive).to(dtype)
    relief = _load_weights((class_weights, is_weighted), label, positive) * (target * logit)
    entropy = tl.load(background_losses + row, mask, 0.0) - tl.where(positive, relief, 0.0)

    box_loss, distance_loss = tl.full((POINTS,), 0, dtype), tl.full((POINTS,), 0, dtype)
    if tl.max(match, 0) >= 0:
        point, side = _sides_of_block(point_count)
        truth = tl.load(matches + image * point_count + point, point < point_count, -1)
        rows = _locate_bins(distances, image, point, side, point_count, bins)
        got, peak, total = _decode(rows, truth >= 0, bins, dtype)
        geometry = points, strides, boxes, image_height, image_width
        wanted, l1_unit = _true_distances(geometry, image * truth_count + truth, point, side, truth >= 0)
        errors = tl.abs(got - wanted) * l1_unit
        if bins > 1:
            gaps = tl.full((4 * POINTS, COLUMNS), 0, dtype)
            start = 0
            while start < bins:
                column = start + tl.arange(0, COLUMNS)[None, :]
                share = _wanted_shares(wanted, column, bins)
                counts = (truth >= 0)[:, None] & (share > 0)
                gaps += tl.where(counts, share * (peak[:, None] - load_columns(rows, column, counts).to(dtype)), 0.0)
                start += COLUMNS
            errors = tl.log(total) + pairwise_sum(gaps)
        box_loss = tl.where(positive, target * (1 - _compare_boxes(got, wanted, side, target)[0]), 0.0)
        distance_loss = tl.where(positive, target * pairwise_sum(tl.reshape(errors, (POINTS, 4))) * 0.25, 0.0)
    store_partial_sums(partial_sums, (box_loss, entropy, distance_loss, target))


@kernel(warps=1)
def _divide_terms(
    partial_sums: tl.tensor,
    box: tl.tensor,
    classification: tl.tensor,
    distance: tl.tensor,
    normalizer: tl.tensor,
    count: tl.int32,
) -> None:
    targets = add_partial_sums(partial_sums, count, 3)
    divisor = tl.where(targets < 1, 1.0, targets)
    tl.store(box, add_partial_sums(partial_sums, count, 0) / divisor)
    tl.store(classification, add_partial_sums(partial_sums, count, 1) / divisor)
    tl.store(distance, add_partial_sums(partial_sums, count, 2) / divisor)
    tl.store(normalizer, divisor)


@device_function
def _load_positives(saved: tl.tuple, image: tl.tensor, point: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """Which points have a truth with a good label, that truth's slot in the batch, its label or -1, and the target."""
    matches, targets, labels = saved
    point_count, classes, truth_count = sizes
    row = image * point_count + point
    match = tl.load(matches + row, point < point_count, -1)
    label = tl.load(labels + image * truth_count + match, (match >= 0) & (match < truth_count), -1)
    positive = (label >= 0) & (label < classes)
    return positive, image * truth_count + match, label, tl.load(targets + row, positive, 0.0)


@kernel(warps=16)
def _head_gradients(
    distances: Strided,
    logits: Strided,
    points: tl.tensor,
    strides: tl.tensor,
    class_weights: tl.tensor,
    boxes: tl.tensor,
    labels: tl.tensor,
    matches: tl.tensor,
    targets: tl.tensor,
    normalizer: tl.tensor,
    by_box: tl.tensor,
    by_classification: tl.tensor,
    by_distance: tl.tensor,
    distances_gradient: Strided,
    logits_gradient: Strided,
    point_count: tl.int32,
    classes: tl.int32,
    bins: tl.int32,
    is_weighted: tl.int32,
    truth_count: tl.int32,
    image_height: tl.float64,
    image_width: tl.float64,
) -> None:
    dtype: tl.constexpr = points.dtype.element_ty
    saved, sizes, divisor = (matches, targets, labels), (point_count, classes, truth_count), tl.load(normalizer)
    image, index = image_and_block(tl.program_id(0), point_count, POINTS)
    _positive, _slot, own_label, target = _load_positives(saved, image, index, sizes)
    rows = locate_rows(logits, image, index, point_count, classes)
    first, step = locate_rows(logits_gradient, image, index, point_count, classes)
    class_scale = divide(tl.load(by_classification), divisor)
    start = 0
    while start < classes:
        label = start + tl.arange(0, CLASSES)[None, :]
        present = (index < point_count)[:, None] & (label < classes)
        error = logistic(load_columns(rows, label, present).to(dtype))[0]
        error -= tl.where(label == own_label[:, None], target[:, None], 0.0)
        scale = class_scale * _load_weights((class_weights, is_weighted), label, label < classes)
        tl.store(first[:, None] + label * step, error * scale, present)
        start += CLASSES

    point, side = _sides_of_block(point_count)
    positive, slot, _label, side_target = _load_positives(saved, image, point, sizes)
    bin_rows = _locate_bins(distances, image, point, side, point_count, bins)
    got, peak, total = _decode(bin_rows, positive, bins, dtype)
    wanted, l1_unit = _true_distances((points, strides, boxes, image_height, image_width), slot, point, side, positive)
    of_box = _compare_boxes(got, wanted, side, -divide(tl.load(by_box), divisor) * target)[1]
    side_scale = divide(tl.load(by_distance), divisor) * side_target * 0.25
    first_bin, bin_step = _locate_bins(distances_gradient, image, point, side, point_count, bins)
    if bins == 1:
        sign = tl.where(got > wanted, 1.0, tl.where(got < wanted, -1.0, 0.0))
        tl.store(first_bin, tl.where(positive, of_box + side_scale * l1_unit * sign, 0.0), point < point_count)
    else:
        reciprocal = divide(tl.full((), 1, dtype), total)
        start = 0
        while start < bins:
            column = start + tl.arange(0, COLUMNS)[None, :]
            values = load_columns(bin_rows, column, positive[:, None] & (column < bins)).to(dtype)
            probability = tl.exp(values - peak[:, None]) * reciprocal[:, None]
            slope = of_box[:, None] * (column.to(dtype) - got[:, None]) * probability
            slope += side_scale[:, None] * (probability - _wanted_shares(wanted, column, bins))
            exists = (point < point_count)[:, None] & (column < bins)
            tl.store(first_bin[:, None] + column * bin_step, tl.where(positive[:, None], slope, 0.0), exists)
            start += COLUMNS


def _head(
    distances: Tensor, logits: Tensor, points: Tensor, strides: Tensor, class_weights: Tensor | None
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """The first tensors and scalars of the loss's kernels. Without weights another tensor stands in, unread."""
    points, strides = points.contiguous(), strides.contiguous()
    tensors = distances, logits, points, strides, strides if class_weights is None else class_weights
    return tensors, (*logits.shape[1:], distances.shape[2] // 4, int(class_weights is not None))


def task_aligned_loss(
    distances: Tensor,
    logits: Tensor,
    points: Tensor,
    strides: Tensor,
    boxes: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    image_height: float,
    image_width: float,
    *settings: Any,
) -> tuple[Tensor, ...]:
    rule, (batch, count, _) = reference.Rule(*settings), logits.shape
    head, sizes = _head(distances, logits, points, strides, class_weights)
    programs = batch * blocks(count, POINTS)
    predicted, background_losses = points.new_empty((batch, count, 4)), points.new_empty((batch, count))
    _read_head(programs, (*head, predicted, background_losses), *sizes)
    found = find_positives(logits, True, predicted, points, boxes, labels, rule)

    targets = points.new_empty((batch, count))
    partial_sums = points.new_empty((programs, TERMS.value), dtype=torch.float64)
    tensors = *head, boxes, labels, *found, background_losses, targets, partial_sums
    _score_points(programs, tensors, *sizes, labels.shape[1], image_height, image_width, rule.eps)
    box, classification, distance, normalizer = (points.new_empty(()) for _ in range(4))
    _divide_terms(1, (partial_sums, box, classification, distance, normalizer), programs)
    return box, classification, distance, found.matches, targets, normalizer


def task_aligned_loss_backward(
    by_box: Tensor,
    by_classification: Tensor,
    by_distance: Tensor,
    matches: Tensor,
    targets: Tensor,
    normalizer: Tensor,
    distances: Tensor,
    logits: Tensor,
    points: Tensor,
    strides: Tensor,
    boxes: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    image_height: float,
    image_width: float,
) -> tuple[Tensor, Tensor]:
    head, sizes = _head(distances, logits, points, strides, class_weights)
    gradients = torch.empty_like(distances), torch.empty_like(logits)
    tensors = *head, boxes, labels, matches, targets, normalizer, by_box, by_classification, by_distance, *gradients
    programs = len(logits) * blocks(logits.shape[1], POINTS)
    _head_gradients(programs, tensors, *sizes, labels.shape[1], image_height, image_width)
    return gradients
