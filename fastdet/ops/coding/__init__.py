"""Boxes as offsets from priors, and back."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdet.ops.core.autograd import Gradient
from fastdet.ops.core.checks import box_shape, check_beside, number, promote
from fastdet.ops.core.dispatch import Operator
from fastdet.ops.core.geometry import MAX_LOG_SCALE, MIN_SIZE_RATIO
from fastdet.ops.core.vmap import Batched

__all__ = ["decode_boxes", "encode_boxes"]

Gradients = tuple[Tensor, Tensor | None]


def variance_pair(variances: Any) -> tuple[float, float]:
    """The user's one argument as the operators' two."""
    if type(variances) is tuple and len(variances) == 2 and type(variances[0]) is type(variances[1]) is float:
        return variances
    is_list = isinstance(variances, (tuple, list, Sequence)) or getattr(variances, "ndim", None) == 1
    if not is_list or len(variances) != 2:
        raise TypeError(f"variances must be a pair of numbers, got {variances!r}")
    return number("variances", variances[0]), number("variances", variances[1])


def check_variances(centre: float, size: float) -> None:
    if not (0 < centre < math.inf and 0 < size < math.inf):
        raise ValueError(f"variances must be finite and above 0, got {(centre, size)}")


def _prepare(name: str, values: Tensor, priors: Tensor, centre: float, size: float) -> tuple[Any, ...]:
    check_beside("priors", priors, (box_shape(name, values, ("...", "P"))[-2], 4), values)
    check_variances(centre, size)
    return *promote(values, priors), centre, size


def _encode_backward(
    _: bool,
    for_priors: bool,
    gradient: Tensor,
    boxes: Tensor,
    priors: Tensor,
    centre_variance: float,
    size_variance: float,
) -> Gradients:
    sizes = boxes[..., 2:] - boxes[..., :2]
    unclamped = sizes / priors[:, 2:] >= MIN_SIZE_RATIO
    by_centre = gradient[..., :2] / (centre_variance * priors[:, 2:])
    by_log_size = gradient[..., 2:].where(unclamped, 0) / size_variance
    by_size = by_log_size / sizes.where(unclamped, 1)
    by_priors = None
    if for_priors:
        shifts = (boxes[..., :2] + boxes[..., 2:]) / 2 - priors[:, :2]
        by_prior_size = -(by_centre * shifts + by_log_size) / priors[:, 2:]
        by_priors = torch.cat([-by_centre, by_prior_size], dim=-1).sum_to_size(priors.shape)
    return torch.cat([by_centre / 2 - by_size, by_centre / 2 + by_size], dim=-1), by_priors


def _decode_backward(
    _: bool,
    for_priors: bool,
    gradient: Tensor,
    offsets: Tensor,
    priors: Tensor,
    centre_variance: float,
    size_variance: float,
) -> Gradients:
    exponents = offsets[..., 2:] * size_variance
    by_centre = gradient[..., :2] + gradient[..., 2:]
    by_prior_scale = (gradient[..., 2:] - gradient[..., :2]) / 2 * exponents.clamp(max=MAX_LOG_SCALE).exp()
    by_exponent = (by_prior_scale * priors[:, 2:]).where(exponents <= MAX_LOG_SCALE, 0)
    by_priors = None
    if for_priors:
        by_prior_size = by_centre * offsets[..., :2] * centre_variance + by_prior_scale
        by_priors = torch.cat([by_centre, by_prior_size], dim=-1).sum_to_size(priors.shape)
    return torch.cat([by_centre * (centre_variance * priors[:, 2:]), by_exponent * size_variance], dim=-1), by_priors


def _coder(name: str, first: str, backward: Callable[..., Gradients]) -> Callable[..., Tensor]:
    return Operator(
        __name__,
        f"{name}(Tensor {first}, Tensor priors, float centre_variance, float size_variance) -> Tensor",
        partial(_prepare, first),
        fake=lambda values, *_: values.new_empty(values.shape),
        gradient=Gradient(backward, arguments=2, selective=True),
        batched=Batched((first,), any_rank=True),
        onnx="reference",
    ).call


_encode_boxes = _coder("encode_boxes", "boxes", _encode_backward)
_decode_boxes = _coder("decode_boxes", "offsets", _decode_backward)


def encode_boxes(boxes: Tensor, priors: Tensor, variances: tuple[float, float] = (0.1, 0.2)) -> Tensor:
    """The offsets that turn priors into boxes, as in R-CNN (Girshick et al. 2014, arXiv:1311.2524).

    Differentiable twice.

    Args:
        boxes: `[...,P,4]`.
        priors: `[P,4]`, as `cx, cy, w, h`.
        variances: `v0` and `v1` below.

    Returns:
        `[...,P,4]`, with `(centre - prior centre) / (v0 * prior size)`, then `log(size / prior size) / v1`. They are
        finite for an empty box.

    >>> encode_boxes(torch.tensor([[1.0, 0, 11, 10]]), torch.tensor([[5.0, 5, 10, 10]]))
    tensor([[1., 0., 0., 0.]])
    """
    return _encode_boxes(boxes, priors, *variance_pair(variances))


def decode_boxes(offsets: Tensor, priors: Tensor, variances: tuple[float, float] = (0.1, 0.2)) -> Tensor:
    """The inverse of `encode_boxes`. Differentiable twice.

    Args:
        offsets: `[...,P,4]`.
        priors: `[P,4]`, as `cx, cy, w, h`.
        variances: As in `encode_boxes`.

    Returns:
        Boxes `[...,P,4]`, not clipped. A side grows to at most 62.5 times its prior's.

    >>> decode_boxes(torch.tensor([[1.0, 0, 0, 0]]), torch.tensor([[5.0, 5, 10, 10]]))
    tensor([[ 1.,  0., 11., 10.]])
    """
    return _decode_boxes(offsets, priors, *variance_pair(variances))
