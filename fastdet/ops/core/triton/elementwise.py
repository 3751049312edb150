"""The driver for the losses of `core/elementwise.py`. A family's two kernels call it with their formula.

A formula takes a flat block of values from each tensor, in the compute dtype, and the settings. The loss gives a block
with one number for each item. The gradients also take such a block, of upstream gradients, and give two of values.
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from fastdet.ops.core.checks import compute_dtype
from fastdet.ops.core.elementwise import NONE, divisor, result_shape
from fastdet.ops.core.triton.launch import Kernel, blocks, device_function
from fastdet.ops.core.triton.strides import Strided
from fastdet.ops.core.triton.sums import pairwise_sum

BLOCK = tl.constexpr(1024)


@device_function
def _load(array: Strided, index: tl.tensor, count: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Values of `[images, rows, columns]`, numbered in that order."""
    if len(array) == 1:
        return tl.load(array[0] + index, index < count, 0.0)
    else:
        line = index // columns
        image = line // rows
        offset = image * array[1] + (line - image * rows) * array[2] + (index - line * columns) * array[3]
        return tl.load(array[0] + offset, index < count, 0.0)


@device_function
def _indices(width: tl.constexpr) -> tl.tensor:
    """Of this program's items."""
    return tl.program_id(0).to(tl.int64) * (BLOCK // width) + tl.arange(0, BLOCK // width)


@device_function
def write_losses(
    formula: tl.constexpr, width: tl.constexpr, arrays: tl.tuple, sizes: tl.tuple, settings: tl.tuple
) -> None:
    """`arrays` are both inputs, the items' losses and the programs' sums. One of the last two is None."""
    count, rows, columns = sizes
    output = arrays[3] if arrays[2] is None else arrays[2]
    first = _load(arrays[0], _indices(1), count, rows, columns).to(output.dtype.element_ty)
    second = _load(arrays[1], _indices(1), count, rows, columns).to(output.dtype.element_ty)
    losses, item = formula(first, second, settings), _indices(width)
    if arrays[2] is None:
        losses = tl.where(item * width < count, losses, 0.0)
        tl.store(output + tl.program_id(0) + tl.arange(0, 1), pairwise_sum(losses[None, :]))
    else:
        tl.store(output + item, losses, item * width < count)


@device_function
def write_gradients(
    formula: tl.constexpr, width: tl.constexpr, arrays: tl.tuple, sizes: tl.tuple, settings: tl.tuple
) -> None:
    """`arrays` are the upstream gradient, both inputs and their gradients, of which the second may be None."""
    count, rows, columns, upstream_step, scale = sizes
    index, item = _indices(1), _indices(width)
    if upstream_step == 0:
        upstream = tl.broadcast_to(tl.load(arrays[0]), item.shape)
    else:
        upstream = tl.load(arrays[0] + item, item * width < count, 0.0)
    first = _load(arrays[1], index, count, rows, columns).to(upstream.dtype)
    second = _load(arrays[2], index, count, rows, columns).to(upstream.dtype)
    by_first, by_second = formula(first, second, upstream * tl.full((), scale, upstream.dtype), settings)
    tl.store(arrays[3] + index, by_first, index < count)
    if arrays[4] is not None:
        tl.store(arrays[4] + index, by_second, index < count)


def _as_images(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, tuple[int, int, int]]:
    """The tensors as `Strided` takes them, and their count, rows and columns."""
    count, shape = first.numel(), first.shape
    if count == 0 or (first.is_contiguous() and second.is_contiguous()):
        return first, second, (count, 1, 1)
    images = shape[0] if len(shape) > 2 else 1
    first, second = first.reshape(images, -1, shape[-1]), second.reshape(images, -1, shape[-1])
    return first, second, (count, first.shape[1], shape[-1])


def launch_loss(kernel: Kernel, width: int, first: Tensor, second: Tensor, reduction: int, *settings: Any) -> Tensor:
    programs = blocks(first.numel(), BLOCK)
    shape = result_shape(first, NONE, width) if reduction == NONE else (programs,)
    output = first.new_empty(shape, dtype=compute_dtype(first))
    first, second, sizes = _as_images(first, second)
    kernel(programs, (first, second, *((output, None) if reduction == NONE else (None, output))), *sizes, *settings)
    if reduction == NONE:
        return output
    items = divisor(first.numel() // width, reduction)
    return output.sum() if items == 1 else output.sum() / items


def launch_backward(
    kernel: Kernel,
    width: int,
    upstream: Tensor,
    first: Tensor,
    second: Tensor,
    for_second: bool,
    reduction: int,
    *settings: Any,
) -> tuple[Tensor, Tensor]:
    by_first, by_second = first.new_empty(first.shape), second.new_empty(second.shape if for_second else 0)
    if first.numel() == 0:
        return by_first, by_second
    upstream_step = int(any(upstream.stride()))
    if upstream_step == 0:
        upstream = upstream.as_strided((), ())
    first, second, sizes = _as_images(first, second)
    tensors = upstream, first, second, by_first, by_second if for_second else None
    scale = 1 / divisor(first.numel() // width, reduction)
    kernel(blocks(first.numel(), BLOCK), tensors, *sizes, upstream_step, scale, *settings)
    return by_first, by_second
