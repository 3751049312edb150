"""Losses that compare two tensors of one shape item by item, where an item is a number or a box.

Each is two operators, `name(first, second, reduction, *settings)` and
`name_backward(upstream, first, second, for_second, reduction, *settings)`. The second gradient is empty unless
`for_second`. Kernels read each tensor in its own half dtype, if it has one.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from fastdet.ops.core.autograd import Gradient, no_second_derivative
from fastdet.ops.core.checks import FLOATS, cast, check_beside, compute_dtype, integer
from fastdet.ops.core.dispatch import Operator

NONE, MEAN, SUM = range(3)


def reduction_code(reduction: str) -> int:
    """TorchScript compiles this, and cannot see the constants above."""
    if reduction not in ["none", "mean", "sum"]:
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got '{reduction}'")
    return ["none", "mean", "sum"].index(reduction)


def result_shape(first: Tensor, reduction: int, width: int) -> tuple[int, ...]:
    return () if reduction != NONE else first.shape if width == 1 else first.shape[:-1]


def divisor(items: int, reduction: int) -> int:
    """The mean of no items is 0."""
    return max(items, 1) if reduction == MEAN else 1


def elementwise_operator(
    family: str,
    name: str,
    inputs: tuple[str, str],
    settings: str,
    width: int,
    check: Callable[..., tuple[Any, ...]],
    onnx: Literal["reference"] | None = None,
) -> Operator:
    """Registers both operators and returns the first.

    Args:
        family: As for `Operator`.
        name: The first operator's.
        inputs: The names of the two tensors.
        settings: The end of the schema.
        width: How many values make an item: 1, or 4 for a box.
        check: Takes the tensors and the settings. Returns them, with the tensors in one shape.
        onnx: As for `Operator`.
    """

    def prepare(first: Tensor, second: Tensor, reduction: int, *values: Any) -> tuple[Any, ...]:
        first, second, *checked = check(first, second, *values)
        if not first.dtype is second.dtype is torch.float32:
            dtype = compute_dtype(first, second)
            first, second = (
                x if dtype is torch.float32 and x.dtype in FLOATS else x.to(dtype) for x in (first, second)
            )
        return first, second, integer("reduction", reduction, NONE, SUM), *checked

    def prepare_backward(upstream: Tensor, first: Tensor, second: Tensor, for_second: bool, *values: Any) -> Any:
        first, second, reduction, *checked = prepare(first, second, *values)
        check_beside("upstream", upstream, result_shape(first, reduction, width), first, (compute_dtype(first),))
        return upstream, first, second, for_second, reduction, *checked

    def fake(first: Tensor, second: Tensor, reduction: int, *_: Any) -> Tensor:
        return first.new_empty(result_shape(first, reduction, width), dtype=compute_dtype(first))

    def fake_backward(upstream: Tensor, first: Tensor, second: Tensor, for_second: bool, *_: Any) -> Any:
        return first.new_empty(first.shape), second.new_empty(second.shape if for_second else 0)

    def backward(_: bool, for_second: bool, upstream: Tensor, first: Tensor, second: Tensor, *values: Any) -> Any:
        by_first, by_second = gradients.call_prepared(upstream, first, second, for_second, *values)
        return by_first, by_second if for_second else None

    tensors = f"Tensor {inputs[0]}, Tensor {inputs[1]}"
    gradients = Operator(
        family,
        f"{name}_backward(Tensor upstream, {tensors}, bool for_second, int reduction, {settings}) -> (Tensor, Tensor)",
        prepare_backward,
        fake_backward,
        no_second_derivative(arguments=3),
    )
    schema = f"{name}({tensors}, int reduction, {settings}) -> Tensor"
    return Operator(family, schema, prepare, fake, Gradient(backward, arguments=2, selective=True), onnx=onnx)


def reference_loss(
    formula: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor, reduction: int
) -> Tensor:
    dtype = compute_dtype(first)
    losses = formula(cast(first, dtype), cast(second, dtype))
    if reduction == MEAN:  # counted with tensors, so that an exported program takes any size
        count = torch.ones_like(losses, dtype=torch.int64).sum().clamp(min=1)
        return (losses.sum()[None] / count).sum()  # the older ONNX exporter divides two scalars in float32
    return losses if reduction == NONE else losses.sum()


def reference_backward(
    formula: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    width: int,
    upstream: Tensor,
    first: Tensor,
    second: Tensor,
    for_second: bool,
    reduction: int,
) -> tuple[Tensor, Tensor]:
    """`formula` takes both tensors and each item's upstream gradient."""
    upstream = upstream / divisor(first.numel() // width, reduction)
    by_first, by_second = formula(cast(first, upstream.dtype), cast(second, upstream.dtype), upstream)
    return cast(by_first, first.dtype), cast(by_second, second.dtype) if for_second else second.new_empty(0)
