"""The IoU of all pairs. One warp fills a tile, so that each thread reuses its boxes across several pairs."""

import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import area, iou, load_box
from fastdet.ops.core.triton.launch import blocks, device_function, kernel

WIDE_ROWS, WIDE_COLUMNS = tl.constexpr(8), tl.constexpr(128)
# Many priors against a few truths would leave most of a wide tile empty.
NARROW_ROWS, NARROW_COLUMNS = tl.constexpr(32), tl.constexpr(16)
MOST_NARROW_COLUMNS = tl.constexpr(64)


@device_function
def _fill_tile(
    boxes1: tl.tensor,
    boxes2: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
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
    tile = result + (image * rows + top) * columns + left
    tl.store(tile + row.to(tl.int64) * columns + column, iou(a, area(a), b, area(b)), has_row & has_column)


@kernel(warps=1, registers=96)
def _pairwise_iou(boxes1: tl.tensor, boxes2: tl.tensor, result: tl.tensor, rows: tl.int64, columns: tl.int64) -> None:
    if columns <= MOST_NARROW_COLUMNS:
        _fill_tile(boxes1, boxes2, result, rows, columns, NARROW_ROWS, NARROW_COLUMNS)
    else:
        _fill_tile(boxes1, boxes2, result, rows, columns, WIDE_ROWS, WIDE_COLUMNS)


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    shape, columns = boxes1.shape, boxes2.shape[-2]
    result = boxes1.new_empty((*shape[:-1], columns))
    height, width = (NARROW_ROWS, NARROW_COLUMNS) if columns <= MOST_NARROW_COLUMNS.value else (WIDE_ROWS, WIDE_COLUMNS)
    programs = shape[:-2].numel() * blocks(shape[-2], height) * blocks(columns, width)
    _pairwise_iou(programs, (boxes1, boxes2, result), shape[-2], columns)
    return result
