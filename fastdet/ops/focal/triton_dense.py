"""The focal loss against dense targets, as a formula for the elementwise driver."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import divide
from fastdet.ops.core.triton.elementwise import launch_backward, launch_loss, write_gradients, write_losses
from fastdet.ops.core.triton.launch import device_function, kernel
from fastdet.ops.core.triton.logistic import logistic
from fastdet.ops.core.triton.strides import Strided
from fastdet.ops.focal.reference import class_weights

TINY_32, TINY_64 = tl.constexpr(torch.finfo(torch.float32).tiny), tl.constexpr(torch.finfo(torch.float64).tiny)


@device_function
def _loss_and_slopes(logit: tl.tensor, target: tl.tensor, settings: tl.tuple) -> tl.tuple:
    """The compiler drops whatever goes unused."""
    positive_weight, negative_weight = tl.full((), settings[0], logit.dtype), tl.full((), settings[1], logit.dtype)
    gamma = tl.full((), settings[2], logit.dtype)
    p, not_p, if_negative, if_positive = logistic(logit)
    rest = 1 - target
    miss, entropy = p * rest + not_p * target, if_negative * rest + if_positive * target
    focus, per_miss = miss * miss, miss * entropy
    if gamma != 2:
        vanishes = miss < tl.full((), TINY_32 if logit.dtype == tl.float32 else TINY_64, logit.dtype)
        power = tl.exp(tl.log(tl.where(vanishes | (miss > 1), 1.0, miss)) * gamma)
        focus = tl.where(vanishes, (gamma == 0).to(logit.dtype), power)
        per_miss = tl.where(vanishes, 0.0, focus * divide(entropy, miss))
    weight, by_miss = target * positive_weight + rest * negative_weight, per_miss * gamma
    by_logit = focus * (p * rest - not_p * target) + by_miss * ((rest - target) * (p * not_p))
    by_target = weight * (by_miss * (not_p - p) - focus * logit) + (focus * entropy) * (
        positive_weight - negative_weight
    )
    return weight * (focus * entropy), weight * by_logit, by_target


@device_function
def _loss(logit: tl.tensor, target: tl.tensor, settings: tl.tuple) -> tl.tensor:
    return _loss_and_slopes(logit, target, settings)[0]


@device_function
def _loss_gradients(logit: tl.tensor, target: tl.tensor, upstream: tl.tensor, settings: tl.tuple) -> tl.tuple:
    _, by_logit, by_target = _loss_and_slopes(logit, target, settings)
    return upstream * by_logit, upstream * by_target


@kernel(warps=4)
def _dense_focal_losses(
    inputs: Strided,
    targets: Strided,
    losses: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    positive_weight: tl.float64,
    negative_weight: tl.float64,
    gamma: tl.float64,
) -> None:
    settings = positive_weight, negative_weight, gamma
    write_losses(_loss, 1, (inputs, targets, losses, sums), (count, rows, columns), settings)


@kernel(warps=4)
def _dense_focal_gradients(
    upstream: tl.tensor,
    inputs: Strided,
    targets: Strided,
    by_inputs: tl.tensor,
    by_targets: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    upstream_step: tl.int32,
    scale: tl.float64,
    positive_weight: tl.float64,
    negative_weight: tl.float64,
    gamma: tl.float64,
) -> None:
    arrays, sizes = (upstream, inputs, targets, by_inputs, by_targets), (count, rows, columns, upstream_step, scale)
    write_gradients(_loss_gradients, 1, arrays, sizes, (positive_weight, negative_weight, gamma))


def sigmoid_focal_loss(inputs: Tensor, targets: Tensor, reduction: int, alpha: float, gamma: float) -> Tensor:
    return launch_loss(_dense_focal_losses, 1, inputs, targets, reduction, *class_weights(alpha), gamma)


def sigmoid_focal_loss_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    *common, alpha, gamma = arguments
    return launch_backward(_dense_focal_gradients, 1, *common, *class_weights(alpha), gamma)
