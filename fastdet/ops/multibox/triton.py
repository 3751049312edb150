"""SSD's loss and its gradient.

After matching, one pass over the logits gives every prior's loss. A program per image then mines and sums. The
gradient is zero for all but a few priors in a hundred, so the backward pass reads the logits of those alone.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import (
    clamp,
    divide,
    encode,
    has_bad_label,
    load_rows,
    load_strided_rows,
    store_rows,
)
from fastdet.ops.core.triton.launch import blocks, device_function, image_and_block, kernel
from fastdet.ops.core.triton.ranking import SCAN, precedes, rank_key
from fastdet.ops.core.triton.softmax import COLUMNS, softmax_terms
from fastdet.ops.core.triton.strides import Strided, load_columns, locate_rows
from fastdet.ops.core.triton.sums import TERMS, add_partial_sums, store_partial_sums
from fastdet.ops.matching.triton import find_matches
from fastdet.ops.mining.triton import mining_cut
from fastdet.ops.multibox import reference

MINED_NEGATIVE = tl.constexpr(reference.MINED_NEGATIVE)
PRIORS = tl.constexpr(128)
ZEROS = tl.constexpr(1024)


@device_function
def _compare_with_truths(
    inputs: tl.tuple, image: tl.tensor, index: tl.tensor, truth: tl.tensor, positive: tl.tensor, variances: tl.tuple
) -> tl.tuple:
    """The errors of the positives' offsets, and the logit column that each prior should predict."""
    offsets, priors, boxes, labels, prior_count, columns = inputs
    dtype: tl.constexpr = priors.dtype.element_ty
    predicted = load_strided_rows(offsets, image, index, prior_count, positive, dtype)
    wanted = encode(load_rows(boxes, truth, positive, dtype), load_rows(priors, index, positive, dtype), variances)
    errors = (predicted[0] - wanted[0], predicted[1] - wanted[1], predicted[2] - wanted[2], predicted[3] - wanted[3])
    return errors, (tl.minimum(tl.load(labels + truth, positive, -1), columns - 2) + 1).to(tl.int32)


@device_function
def _smooth_l1(error: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(error) < 1, error * error * 0.5, tl.abs(error) - 0.5)


@kernel(warps=4)
def _prior_losses(
    offsets: Strided,
    logits: Strided,
    priors: tl.tensor,
    boxes: tl.tensor,
    labels: tl.tensor,
    roles: tl.tensor,
    losses: tl.tensor,
    prior_count: tl.int32,
    columns: tl.int32,
    truth_count: tl.int32,
    centre_variance: tl.float64,
    size_variance: tl.float64,
) -> None:
    """Fill `losses [B,2,P]` with each prior's cross-entropy and smooth L1."""
    dtype: tl.constexpr = priors.dtype.element_ty
    image, index = image_and_block(tl.program_id(0), prior_count, PRIORS)
    mask = index < prior_count
    row = image * prior_count + index
    role = tl.load(roles + row, mask, -1)
    inputs, truth = (offsets, priors, boxes, labels, prior_count, columns), image * truth_count + role
    errors, target = _compare_with_truths(inputs, image, index, truth, role >= 0, (centre_variance, size_variance))
    distance = (_smooth_l1(errors[0]) + _smooth_l1(errors[1])) + (_smooth_l1(errors[2]) + _smooth_l1(errors[3]))
    first, step = locate_rows(logits, image, index, prior_count, columns)
    peak, total = softmax_terms((first, step), mask, columns, dtype)
    entropy = tl.log(total) - (tl.load(first + target * step, mask).to(dtype) - peak)
    losses += image * prior_count * 2
    tl.store(losses + index, entropy, mask)
    tl.store(losses + prior_count + index, tl.where(role >= 0, distance, 0.0), mask)


@device_function
def _read_negatives(source: tl.tuple, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    entropies, roles = source
    return rank_key(tl.load(entropies + index, mask)), index, tl.load(roles + index, mask, 0) < 0


@kernel(warps=16)
def _mine_and_sum(
    losses: tl.tensor,
    labels: tl.tensor,
    roles: tl.tensor,
    partial_sums: tl.tensor,
    prior_count: tl.int32,
    classes: tl.int32,
    truth_count: tl.int32,
    ratio: tl.float64,
) -> None:
    """Mark an image's mined negatives. Sum both losses and its positives, which are NaN if a label is bad."""
    image = tl.program_id(0).to(tl.int64)
    losses += image * prior_count * 2
    roles += image * prior_count
    cut_key, cut_position, positives = mining_cut(_read_negatives, (losses, roles), prior_count, ratio)
    localization = tl.full((SCAN,), 0, losses.dtype.element_ty)
    confidence = tl.full((SCAN,), 0, losses.dtype.element_ty)
    start = 0
    while start < prior_count:
        index = start + tl.arange(0, SCAN)
        mask = index < prior_count
        entropy = tl.load(losses + index, mask, 0.0)
        negative = tl.load(roles + index, mask, 0) < 0
        mined = negative & precedes(rank_key(entropy), index, cut_key, cut_position)
        localization += tl.load(losses + prior_count + index, mask, 0.0)
        confidence += tl.where(negative == mined, entropy, 0.0)
        tl.store(roles + index, MINED_NEGATIVE, mined)
        start += SCAN
    bad = has_bad_label(labels + image * truth_count, truth_count, classes, SCAN // 4)
    weight = tl.where(bad, float("nan"), positives.to(tl.float64))
    store_partial_sums(partial_sums, (tl.sum(localization, 0), tl.sum(confidence, 0), weight))


@kernel(warps=1)
def _normalize(
    partial_sums: tl.tensor, localization: tl.tensor, confidence: tl.tensor, normalizer: tl.tensor, batch: tl.int32
) -> None:
    positives = add_partial_sums(partial_sums, batch, 2)
    divisor = tl.where(positives < 1, 1.0, positives)
    tl.store(localization, add_partial_sums(partial_sums, batch, 0) / divisor)
    tl.store(confidence, add_partial_sums(partial_sums, batch, 1) / divisor)
    tl.store(normalizer, divisor)


@device_function
def _fill_zeros(array: tl.tensor, count: tl.tensor) -> None:
    start = tl.full((), 0, tl.int64)
    while start < count:
        lanes = tl.arange(0, ZEROS)
        tl.store(array + start + lanes, tl.full((ZEROS,), 0, tl.float32), lanes < count - start)
        start += ZEROS


@kernel(warps=4)
def _gradients(
    localization_gradient: tl.tensor,
    confidence_gradient: tl.tensor,
    offsets: Strided,
    logits: Strided,
    priors: tl.tensor,
    boxes: tl.tensor,
    labels: tl.tensor,
    roles: tl.tensor,
    normalizer: tl.tensor,
    offsets_gradient: tl.tensor,
    logits_gradient: tl.tensor,
    prior_count: tl.int32,
    columns: tl.int32,
    truth_count: tl.int32,
    centre_variance: tl.float64,
    size_variance: tl.float64,
) -> None:
    dtype: tl.constexpr = priors.dtype.element_ty
    image, index = image_and_block(tl.program_id(0), prior_count, PRIORS)
    mask = index < prior_count
    row = image * prior_count + index
    role = tl.load(roles + row, mask, -1)
    first = tl.min(index, 0)
    filled = tl.minimum(prior_count - first, PRIORS).to(tl.int64)
    _fill_zeros(logits_gradient + (image * prior_count + first) * columns, filled * columns)
    _fill_zeros(offsets_gradient + (image * prior_count + first) * 4, filled * 4)
    positive = (role >= 0) & (role < truth_count)
    used = positive | (role == MINED_NEGATIVE)
    tl.debug_barrier()
    if tl.max(used.to(tl.int32), 0) != 0:
        inputs, truth = (offsets, priors, boxes, labels, prior_count, columns), image * truth_count + role
        errors, target = _compare_with_truths(inputs, image, index, truth, positive, (centre_variance, size_variance))
        scale = divide(tl.load(localization_gradient).to(dtype), tl.load(normalizer))
        slopes = (
            clamp(errors[0], -1, 1) * scale,
            clamp(errors[1], -1, 1) * scale,
            clamp(errors[2], -1, 1) * scale,
            clamp(errors[3], -1, 1) * scale,
        )
        store_rows(offsets_gradient, row, slopes, positive)

        scale = divide(tl.load(confidence_gradient).to(dtype), tl.load(normalizer))
        rows = locate_rows(logits, image, index, prior_count, columns)
        peak, total = softmax_terms(rows, used, columns, dtype)
        reciprocal = divide(tl.full((), 1, dtype), total)
        start = 0
        while start < columns:
            column = start + tl.arange(0, COLUMNS)[None, :]
            place, wanted = (row * columns)[:, None] + column, used[:, None] & (column < columns)
            probability = tl.exp(load_columns(rows, column, wanted).to(dtype) - peak[:, None]) * reciprocal[:, None]
            error = tl.where(column == target[:, None], probability - 1, probability)
            tl.store(logits_gradient + place, error * scale, wanted)
            start += COLUMNS


def multibox_loss(
    offsets: Tensor,
    logits: Tensor,
    priors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    iou_threshold: float,
    ratio: float,
    *variances: *tuple[float, float],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, prior_count, columns = logits.shape
    truth_count = labels.shape[1]
    priors, boxes, labels = priors.contiguous(), boxes.contiguous(), labels.contiguous()
    roles = find_matches(priors, boxes, labels, iou_threshold, torch.int32)
    losses = priors.new_empty((batch, 2, prior_count))
    tensors = (offsets, logits, priors, boxes, labels, roles, losses)
    _prior_losses(batch * blocks(prior_count, PRIORS), tensors, prior_count, columns, truth_count, *variances)
    partial_sums = priors.new_empty((batch, TERMS.value), dtype=torch.float64)
    _mine_and_sum(batch, (losses, labels, roles, partial_sums), prior_count, columns - 1, truth_count, ratio)
    localization, confidence, normalizer = priors.new_empty(()), priors.new_empty(()), priors.new_empty(())
    _normalize(1, (partial_sums, localization, confidence, normalizer), batch)
    return localization, confidence, roles, normalizer


def multibox_loss_backward(
    localization_gradient: Tensor,
    confidence_gradient: Tensor,
    offsets: Tensor,
    logits: Tensor,
    priors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    roles: Tensor,
    normalizer: Tensor,
    *variances: *tuple[float, float],
) -> tuple[Tensor, Tensor]:
    batch, prior_count, columns = logits.shape
    truth_count = labels.shape[1]
    gradients = offsets.new_empty(offsets.shape), logits.new_empty(logits.shape)
    saved = (offsets, logits, priors, boxes, labels, roles, normalizer)
    tensors = (localization_gradient, confidence_gradient, *saved, *gradients)
    _gradients(batch * blocks(prior_count, PRIORS), tensors, prior_count, columns, truth_count, *variances)
    return gradients
