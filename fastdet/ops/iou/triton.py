"""The IoU and its variants for all pairs. A program fills a tile, and each thread reuses its boxes across pairs."""

from functools import partial

import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import area, iou, load_box
from fastdet.ops.core.triton.iou_variants import iou_variant, measure
from fastdet.ops.core.triton.launch import Kernel, blocks, device_function, kernel
from fastdet.ops.iou.triton_backward import box_iou_backward

__all__ = ["box_iou", "box_iou_backward", "box_iou_variant"]

WIDE_ROWS, WIDE_COLUMNS = tl.constexpr(8), tl.constexpr(128)
# Many priors against a few truths would leave most of a wide tile empty.
NARROW_ROWS, NARROW_COLUMNS = tl.constexpr(32), tl.constexpr(16)
MOST_NARROW_COLUMNS = tl.constexpr(64)


@device_function
def _fill_tile(arrays: tl.tuple, sizes: tl.tuple, variant: tl.tuple, height: tl.constexpr, width: tl.constexpr) -> None:
    """`variant` is the kind and eps, or empty for the plain IoU."""
    boxes1, boxes2, result = arrays
    rows, columns = sizes
    across = ((columns + (width - 1)) // width).to(tl.int32)
    down = ((rows + (height - 1)) // height).to(tl.int32)
    band = tl.program_id(0) // across
    image = (band // down).to(tl.int64)
    top, left = (band % down).to(tl.int64) * height, (tl.program_id(0) % across).to(tl.int64) * width
    row, column = tl.arange(0, height)[:, None], tl.arange(0, width)[None, :]
    has_row = row < tl.minimum(rows - top, height).to(tl.int32)
    has_column = column < tl.minimum(columns - left, width).to(tl.int32)
    a = load_box(boxes1 + (image * rows + top) * 4 + row * 4, has_row)
    b = load_box(boxes2 + (image * columns + left) * 4 + column * 4, has_column)
    if len(variant) == 0:
        values = iou(a, area(a), b, area(b))
    else:
        kind, eps = variant[0], tl.full((), variant[1], result.dtype.element_ty)
        values = iou_variant(measure(a, kind, 0.0), measure(b, kind, 0.0), kind, (0.0, eps, eps))
    tile = result + (image * rows + top) * columns + left
    tl.store(tile + row.to(tl.int64) * columns + column, values, has_row & has_column)


@device_function
def _fill_matrix(arrays: tl.tuple, sizes: tl.tuple, variant: tl.tuple) -> None:
    if sizes[1] <= MOST_NARROW_COLUMNS:
        _fill_tile(arrays, sizes, variant, NARROW_ROWS, NARROW_COLUMNS)
    else:
        _fill_tile(arrays, sizes, variant, WIDE_ROWS, WIDE_COLUMNS)


@kernel(warps=1, registers=96)
def _pairwise_iou(boxes1: tl.tensor, boxes2: tl.tensor, result: tl.tensor, rows: tl.int64, columns: tl.int64) -> None:
    _fill_matrix((boxes1, boxes2, result), (rows, columns), ())


@kernel(warps=4)
def _pairwise_variant(
    boxes1: tl.tensor,
    boxes2: tl.tensor,
    result: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    kind: tl.int32,
    eps: tl.float64,
) -> None:
    _fill_matrix((boxes1, boxes2, result), (rows, columns), (kind, eps))


def _matrix(fill: Kernel, boxes1: Tensor, boxes2: Tensor, *variant: float) -> Tensor:
    shape, columns = boxes1.shape, boxes2.shape[-2]
    result = boxes1.new_empty((*shape[:-1], columns))
    height, width = (NARROW_ROWS, NARROW_COLUMNS) if columns <= MOST_NARROW_COLUMNS.value else (WIDE_ROWS, WIDE_COLUMNS)
    programs = shape[:-2].numel() * blocks(shape[-2], height) * blocks(columns, width)
    fill(programs, (boxes1, boxes2, result), shape[-2], columns, *variant)
    return result


box_iou = partial(_matrix, _pairwise_iou)
box_iou_variant = partial(_matrix, _pairwise_variant)
