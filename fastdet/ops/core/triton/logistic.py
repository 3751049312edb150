"""The sigmoid and softplus of a logit, of which binary cross-entropies are made."""

import triton.language as tl

from fastdet.ops.core.triton.box_math import divide
from fastdet.ops.core.triton.launch import device_function


@device_function
def _atanh_over_argument(square: tl.tensor, terms: tl.constexpr) -> tl.tensor:
    series = tl.full((), 1.0 / (2 * terms + 1), square.dtype)
    for term in tl.static_range(terms - 1, -1, -1):
        series = series * square + tl.full((), 1.0 / (2 * term + 1), square.dtype)
    return series


@device_function
def logistic(x: tl.tensor) -> tl.tuple:
    """`sigmoid(x)`, `sigmoid(-x)`, `softplus(x)` and `softplus(-x)`, accurate however small. NaN gives NaN.

    With `e = exp(-|x|)`, `log(1 + e) = 2 atanh(s)` for `s = e / (2 + e)` in 0..1/3, where the series is short.
    """
    e = tl.exp(-tl.abs(x))
    reciprocal = divide(tl.full((), 1, x.dtype), (e + 1) * (e + 2))
    high, twice_s = (e + 2) * reciprocal, e * ((e + e + 2) * reciprocal)
    square = twice_s * twice_s * 0.25
    tail = twice_s * (_atanh_over_argument(square, 6) if x.dtype == tl.float32 else _atanh_over_argument(square, 16))
    negative = x < 0
    return (
        tl.where(negative, e * high, high),
        tl.where(negative, high, e * high),
        tl.where(negative, 0.0, x) + tail,
        tl.where(negative, -x, 0.0) + tail,
    )
