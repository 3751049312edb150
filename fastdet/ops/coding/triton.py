"""Boxes as offsets from priors, and back. Each box is one wide load and one wide store."""

import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import decode, encode, load_rows, load_strided_rows, store_rows
from fastdet.ops.core.triton.launch import Kernel, blocks, device_function, kernel
from fastdet.ops.core.triton.strides import Strided

BLOCK = tl.constexpr(256)


@device_function
def _convert_block(convert: tl.constexpr, arrays: tl.tuple, sizes: tl.tuple, variances: tl.tuple) -> None:
    values, priors, result = arrays
    count, prior_count = sizes
    first = tl.program_id(0).to(tl.int64) * BLOCK
    lanes = tl.arange(0, BLOCK)
    mask = first + lanes < count
    row = (first % prior_count).to(tl.int32) + lanes
    prior_index = row % prior_count
    if len(values) == 1:
        value = load_rows(values[0] + first * 4, lanes, mask, priors.dtype.element_ty)
    else:
        image = first // prior_count + row // prior_count
        value = load_strided_rows(values, image, prior_index, prior_count, mask, priors.dtype.element_ty)
    prior = load_rows(priors, prior_index, mask, priors.dtype.element_ty)
    store_rows(result + first * 4, lanes, convert(value, prior, variances), mask)


@kernel(warps=4)
def _encode(
    boxes: Strided,
    priors: tl.tensor,
    offsets: tl.tensor,
    count: tl.int64,
    prior_count: tl.int32,
    centre_variance: tl.float64,
    size_variance: tl.float64,
) -> None:
    _convert_block(encode, (boxes, priors, offsets), (count, prior_count), (centre_variance, size_variance))


@kernel(warps=4)
def _decode(
    offsets: Strided,
    priors: tl.tensor,
    boxes: tl.tensor,
    count: tl.int64,
    prior_count: tl.int32,
    centre_variance: tl.float64,
    size_variance: tl.float64,
) -> None:
    _convert_block(decode, (offsets, priors, boxes), (count, prior_count), (centre_variance, size_variance))


def _convert(convert: Kernel, values: Tensor, priors: Tensor, *variances: float) -> Tensor:
    count, prior_count = values.numel() // 4, values.shape[-2]
    result = values.new_empty(values.shape)
    convert(blocks(count, BLOCK), (values, priors, result), count, prior_count, *variances)
    return result


def encode_boxes(boxes: Tensor, priors: Tensor, centre_variance: float, size_variance: float) -> Tensor:
    return _convert(_encode, boxes, priors, centre_variance, size_variance)


def decode_boxes(offsets: Tensor, priors: Tensor, centre_variance: float, size_variance: float) -> Tensor:
    return _convert(_decode, offsets, priors, centre_variance, size_variance)
