"""Reading a large input in place, whatever its strides.

A kernel annotates the parameter as `Strided`, is given the tensor as usual, and finds its rows with `locate_rows`:

    rows = locate_rows(logits, image, row, row_count, columns)
    values = load_columns(rows, start + tl.arange(0, 8)[None, :], mask)

The kernel is compiled once for each layout that it meets: contiguous, adjacent columns, adjacent rows (channels-first),
or none of these. Triton spreads a block over the threads to suit the layout, so that loads coalesce. That also changes
the order of a `tl.sum`; add floats with `sums.pairwise_sum`, so that every layout gives the same bits.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

# A `[B,N,C]` input, as `(pointer,)` if it is contiguous, else as `(pointer, image, row and column strides)`.
# An `[N,C]` tensor is one image, and further leading axes count as images.
Strided: TypeAlias = tl.tuple

_device_function: Callable[[Callable[..., Any]], Any] = triton.jit  # `launch` imports this module


def with_strides(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.is_contiguous():
        return (tensor,)
    if tensor.dim() != 3:
        tensor = tensor.reshape(-1, *tensor.shape[-2:])
    return tensor, *tensor.stride()


@_device_function
def locate_rows(array: Strided, image: tl.tensor, row: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """A pointer to the first element of each row, and the step from one column to the next. `image` has 64 bits."""
    if len(array) == 1:
        return array[0] + (image * rows + row) * columns, 1
    else:
        return array[0] + image * array[1] + row.to(tl.int64) * array[2], array[3]


@_device_function
def locate_image(array: Strided, image: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """A pointer to an image, and its 64-bit row and column steps.

    Unlike `array`, this may go into another tuple, where Triton 3.6 would lose a stride that is compiled in.
    """
    one = tl.full((), 1, tl.int64)
    if len(array) == 1:
        return array[0] + image * rows * columns, one * columns, one
    else:
        return array[0] + image * array[1], one * array[2], one * array[3]


@_device_function
def load_columns(rows: tl.tuple, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A block with these columns of each located row. Masked elements hold no particular value."""
    first, step = rows
    return tl.load(first[:, None] + column * step, mask)
