"""Boxes as offsets from priors, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdet.backends.reference.coding import MAX_LOG_SCALE, MIN_SIZE_RATIO
from fastdet.ops._checks import box_shape, check_beside, compute_dtype, dense, variance_pair
from fastdet.ops._dispatch import Gradient, define, save_inputs

Gradients = tuple[Tensor, Tensor | None, None, None]


def _encode_backward(ctx: Any, gradient: Tensor) -> Gradients:
    boxes, priors = ctx.saved_tensors
    centre_variance, size_variance = ctx.settings
    sizes = boxes[..., 2:] - boxes[..., :2]
    unclamped = sizes / priors[:, 2:] >= MIN_SIZE_RATIO
    by_centre = gradient[..., :2] / (centre_variance * priors[:, 2:])
    by_log_size = gradient[..., 2:].where(unclamped, 0) / size_variance
    by_size = by_log_size / sizes.where(unclamped, 1)
    by_priors = None
    if ctx.needs_input_grad[1]:
        shifts = (boxes[..., :2] + boxes[..., 2:]) / 2 - priors[:, :2]
        by_prior_size = -(by_centre * shifts + by_log_size) / priors[:, 2:]
        by_priors = torch.cat([-by_centre, by_prior_size], dim=-1).sum_to_size(priors.shape)
    return torch.cat([by_centre / 2 - by_size, by_centre / 2 + by_size], dim=-1), by_priors, None, None


def _decode_backward(ctx: Any, gradient: Tensor) -> Gradients:
    offsets, priors = ctx.saved_tensors
    centre_variance, size_variance = ctx.settings
    exponents = offsets[..., 2:] * size_variance
    by_centre = gradient[..., :2] + gradient[..., 2:]
    by_prior_scale = (gradient[..., 2:] - gradient[..., :2]) / 2 * exponents.clamp(max=MAX_LOG_SCALE).exp()
    by_exponent = (by_prior_scale * priors[:, 2:]).where(exponents <= MAX_LOG_SCALE, 0)
    by_priors = None
    if ctx.needs_input_grad[1]:
        by_prior_size = by_centre * offsets[..., :2] * centre_variance + by_prior_scale
        by_priors = torch.cat([by_centre, by_prior_size], dim=-1).sum_to_size(priors.shape)
    by_offsets = torch.cat([by_centre * (centre_variance * priors[:, 2:]), by_exponent * size_variance], dim=-1)
    return by_offsets, by_priors, None, None


def _fake(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


_ARGUMENTS = "Tensor priors, float centre_variance, float size_variance) -> Tensor"
_encode = define(f"encode_boxes(Tensor boxes, {_ARGUMENTS}", _fake, Gradient(save_inputs, _encode_backward))
_decode = define(f"decode_boxes(Tensor offsets, {_ARGUMENTS}", _fake, Gradient(save_inputs, _decode_backward))


def _code(operator: Callable[..., Tensor], name: str, values: Tensor, priors: Tensor, variances: Any) -> Tensor:
    check_beside("priors", priors, (box_shape(name, values, "...", "P")[-2], 4), values)
    dtype = compute_dtype(values, priors)
    return operator(dense(values, dtype), dense(priors, dtype), *variance_pair(variances))


def encode_boxes(boxes: Tensor, priors: Tensor, variances: tuple[float, float] = (0.1, 0.2)) -> Tensor:
    """The offsets `[...,P,4]` that turn `priors [P,4]` into `boxes [...,P,4]`. Differentiable.

    They are `(centre - prior centre) / (variances[0] * prior size)` and `log(size / prior size) / variances[1]`, and
    stay finite for an empty box.

    >>> encode_boxes(torch.tensor([[1.0, 0, 11, 10]]), torch.tensor([[5.0, 5, 10, 10]]))
    tensor([[1., 0., 0., 0.]])
    """
    return _code(_encode, "boxes", boxes, priors, variances)


def decode_boxes(offsets: Tensor, priors: Tensor, variances: tuple[float, float] = (0.1, 0.2)) -> Tensor:
    """The inverse of `encode_boxes`. A box grows to at most 62.5 times its prior, and is not clipped. Differentiable.

    >>> decode_boxes(torch.tensor([[1.0, 0, 0, 0]]), torch.tensor([[5.0, 5, 10, 10]]))
    tensor([[ 1.,  0., 11., 10.]])
    """
    return _code(_decode, "offsets", offsets, priors, variances)
