"""The focal loss and its gradient. A program takes a block of an image's anchors, a few classes at a time."""

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.checks import compute_dtype
from fastdet.ops.core.triton.launch import blocks, device_function, image_and_block, kernel
from fastdet.ops.core.triton.logistic import logistic
from fastdet.ops.core.triton.strides import Strided, load_columns, locate_rows
from fastdet.ops.core.triton.sums import TERMS, add_partial_sums, pairwise_sum, store_partial_sums
from fastdet.ops.focal import reference
from fastdet.ops.focal.triton_dense import sigmoid_focal_loss, sigmoid_focal_loss_backward

__all__ = ["focal_loss", "focal_loss_backward", "sigmoid_focal_loss", "sigmoid_focal_loss_backward"]

IGNORED, MOST_SURPRISE = tl.constexpr(reference.IGNORED), tl.constexpr(reference.MOST_SURPRISE)
ANCHORS, COLUMNS = tl.constexpr(64), tl.constexpr(16)


@device_function
def focal_term(logit: tl.tensor, gamma: tl.tensor) -> tl.tuple:
    """The unweighted loss and slope of a logit whose target is 0. For a target of 1, negate the logit and the slope."""
    p, not_p, entropy, surprise = logistic(logit)
    focus = p * p
    if gamma != 2:
        focus = tl.exp(tl.where(surprise > MOST_SURPRISE, MOST_SURPRISE, surprise) * -gamma)
    return focus * entropy, focus * ((not_p * gamma) * entropy + p)


@device_function
def _weighted_terms(logit: tl.tensor, positive: tl.tensor, settings: tl.tuple) -> tl.tuple:
    positive_weight, negative_weight = tl.full((), settings[0], logit.dtype), tl.full((), settings[1], logit.dtype)
    loss, slope = focal_term(tl.where(positive, -logit, logit), tl.full((), settings[2], logit.dtype))
    return (
        loss * tl.where(positive, positive_weight, negative_weight),
        slope * tl.where(positive, -positive_weight, negative_weight),
    )


@kernel(warps=4)
def _sum_focal_losses(
    logits: Strided,
    classes: tl.tensor,
    partial_sums: tl.tensor,
    anchors: tl.int32,
    columns: tl.int32,
    positive_weight: tl.float64,
    negative_weight: tl.float64,
    gamma: tl.float64,
) -> None:
    dtype: tl.constexpr = tl.float64 if logits[0].dtype.element_ty == tl.float64 else tl.float32
    image, anchor = image_and_block(tl.program_id(0), anchors, ANCHORS)
    wanted = tl.load(classes + image * anchors + anchor, anchor < anchors, IGNORED)
    rows = locate_rows(logits, image, anchor, anchors, columns)
    sums = tl.full((ANCHORS, COLUMNS), 0, dtype)
    start = 0
    while start < columns:
        column = start + tl.arange(0, COLUMNS)[None, :]
        counted = (wanted != IGNORED)[:, None] & (column < columns)
        logit = load_columns(rows, column, counted).to(dtype)
        loss = _weighted_terms(logit, wanted[:, None] == column, (positive_weight, negative_weight, gamma))[0]
        sums += tl.where(counted, loss, 0.0)
        start += COLUMNS
    losses = tl.where((wanted < IGNORED) | (wanted >= columns), float("nan"), pairwise_sum(sums))
    store_partial_sums(partial_sums, (losses.to(tl.float64),))


@kernel(warps=4)
def _total_focal_losses(partial_sums: tl.tensor, sums: tl.tensor, per_image: tl.int32) -> None:
    image = tl.program_id(0).to(tl.int64)
    tl.store(sums + image, add_partial_sums(partial_sums + image * per_image * TERMS, per_image, 0))


@kernel(warps=4)
def _fill_focal_gradient(
    upstream: tl.tensor,
    logits: Strided,
    classes: tl.tensor,
    gradient: tl.tensor,
    anchors: tl.int32,
    columns: tl.int32,
    positive_weight: tl.float64,
    negative_weight: tl.float64,
    gamma: tl.float64,
) -> None:
    image, anchor = image_and_block(tl.program_id(0), anchors, ANCHORS)
    scale = tl.load(upstream + image)
    wanted = tl.load(classes + image * anchors + anchor, anchor < anchors, IGNORED)[:, None]
    rows = locate_rows(logits, image, anchor, anchors, columns)
    gradient += (image * anchors + anchor)[:, None] * columns
    start = 0
    while start < columns:
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (anchor < anchors)[:, None] & (column < columns)
        logit = load_columns(rows, column, inside).to(scale.dtype)
        slope = _weighted_terms(logit, wanted == column, (positive_weight, negative_weight, gamma))[1] * scale
        slope = tl.where((wanted < IGNORED) | (wanted >= columns), float("nan"), slope)
        tl.store(gradient + column, tl.where(wanted == IGNORED, 0.0, slope), inside)
        start += COLUMNS


def focal_loss(logits: Tensor, classes: Tensor, alpha: float, gamma: float) -> Tensor:
    batch, anchors, columns = logits.shape
    per_image = blocks(anchors, ANCHORS)
    partial_sums = logits.new_empty((batch * per_image, TERMS.value), dtype=torch.float64)
    weights = reference.class_weights(alpha)
    _sum_focal_losses(batch * per_image, (logits, classes, partial_sums), anchors, columns, *weights, gamma)
    sums = logits.new_empty(batch, dtype=compute_dtype(logits))
    _total_focal_losses(batch, (partial_sums, sums), per_image)
    return sums


def focal_loss_backward(gradient: Tensor, logits: Tensor, classes: Tensor, alpha: float, gamma: float) -> Tensor:
    batch, anchors, columns = logits.shape
    slopes = logits.new_empty(logits.shape)
    tensors, weights = (gradient, logits, classes, slopes), reference.class_weights(alpha)
    _fill_focal_gradient(batch * blocks(anchors, ANCHORS), tensors, anchors, columns, *weights, gamma)
    return slopes
