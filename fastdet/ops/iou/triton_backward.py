"""Both gradients of a matrix of IoUs, in one pass over the upstream gradient.

Each image's pairs are cut into pieces, one for each program. A piece gives each of its boxes a share of its gradient,
and the shares are then added up. Pieces grow with the shorter side, which keeps the shares' memory linear.
"""

import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import load_box, load_rows, store_rows
from fastdet.ops.core.triton.iou_variants import PLAIN, box_gradient, iou_with_partials, measure
from fastdet.ops.core.triton.launch import blocks, device_function, kernel
from fastdet.ops.core.triton.strides import load_columns, locate_rows

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(128)
MOST_PIECES_ALONG_SHORTER_SIDE = tl.constexpr(32)


@device_function
def _load_measured(boxes: tl.tensor, index: tl.tensor, end: tl.tensor, kind: tl.tensor) -> tl.tuple:
    """The last box stands in for those past the end. For the plain IoU, a box whose area is not finite is a point."""
    box = load_box(boxes + tl.minimum(index, end - 1).to(tl.int64) * 4, index >= 0)
    area = (box[2] - box[0]) * (box[3] - box[1])
    counts = (area - area == 0) | (kind != PLAIN)
    low = tl.where(counts, box[0], 0.0), tl.where(counts, box[1], 0.0)
    return measure((low[0], low[1], tl.where(counts, box[2], 0.0), tl.where(counts, box[3], 0.0)), kind, 0.0)


@device_function
def _add(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@device_function
def _sum(box: tl.tuple, axis: tl.constexpr) -> tl.tuple:
    return tl.sum(box[0], axis), tl.sum(box[1], axis), tl.sum(box[2], axis), tl.sum(box[3], axis)


@kernel(warps=8)
def _iou_gradient_shares(
    upstream: tl.tensor,
    boxes1: tl.tensor,
    boxes2: tl.tensor,
    row_shares: tl.tensor,
    column_shares: tl.tensor,
    image_step: tl.int64,
    row_step: tl.int64,
    column_step: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    height: tl.int32,
    width: tl.int32,
    kind: tl.int32,
    eps: tl.float64,
) -> None:
    dtype: tl.constexpr = boxes1.dtype.element_ty
    epsilons = 0.0, tl.full((), eps, dtype), tl.full((), eps, dtype)
    view = upstream, image_step, row_step, column_step
    down, across = (rows - 1) // height + 1, (columns - 1) // width + 1
    band, strip = tl.program_id(0) // across, tl.program_id(0) % across
    image, first_row, first_column = (band // down).to(tl.int64), band % down * height, strip * width
    bottom = first_row + tl.minimum(height, rows - first_row)
    right = first_column + tl.minimum(width, columns - first_column)
    row_shares += (image * across + strip) * rows * 4
    column_shares += band.to(tl.int64) * columns * 4

    left = first_column
    while left < right:
        column = left + tl.arange(0, COLUMNS)
        b = _load_measured(boxes2 + image * columns * 4, column[None, :], right, kind)
        zero = tl.full((ROWS, COLUMNS), 0, dtype)
        column_sums = zero, zero, zero, zero
        top = first_row
        while top < bottom:
            row = top + tl.arange(0, ROWS)
            inside = (row < bottom)[:, None] & (column < right)[None, :]
            weights = load_columns(locate_rows(view, image, row, rows, columns), column[None, :], inside)
            a = _load_measured(boxes1 + image * rows * 4, row[:, None], bottom, kind)
            _, by_a, by_b = iou_with_partials(a, b, kind, epsilons, tl.where(inside, weights, 0.0))
            column_sums = _add(column_sums, box_gradient(b, by_b, kind))
            share = _sum(box_gradient(a, by_a, kind), 1)
            if left != first_column:
                share = _add(share, load_rows(row_shares, row, row < bottom, dtype))
                tl.debug_barrier()
            store_rows(row_shares, row, share, row < bottom)
            top += ROWS
        store_rows(column_shares, column, _sum(column_sums, 0), column < right)
        tl.debug_barrier()
        left += COLUMNS


def _total(shares: Tensor) -> Tensor:
    return shares.squeeze(-3) if shares.shape[-3] == 1 else shares.sum(-3)


def box_iou_backward(upstream: Tensor, boxes1: Tensor, boxes2: Tensor, kind: int, eps: float) -> tuple[Tensor, Tensor]:
    *leading, rows, columns = upstream.shape
    # The formulas are symmetric, so the boxes change places if that makes the rows long enough, or contiguous.
    is_transposed = rows >= COLUMNS.value and upstream.stride(-2) == 1 != upstream.stride(-1)
    if rows > columns if columns < COLUMNS.value else is_transposed:
        return box_iou_backward(upstream.mT, boxes2, boxes1, kind, eps)[::-1]
    side = max(blocks(min(rows, columns), MOST_PIECES_ALONG_SHORTER_SIDE), 1)
    height, width = blocks(side, ROWS) * ROWS.value, blocks(side, COLUMNS) * COLUMNS.value
    down, across = -(-rows // height), -(-columns // width)
    shares = boxes1.new_empty((*leading, across, rows, 4)), boxes1.new_empty((*leading, down, columns, 4))
    if upstream.numel() > 0:
        images = upstream.reshape(-1, rows, columns)
        # Its strides stay run-time values: which of them is 1 depends on the sizes, and no size may recompile.
        tensors = images[0, 0, 0], boxes1, boxes2, *shares
        sizes = *images.stride(), rows, columns, height, width
        _iou_gradient_shares(len(images) * down * across, tensors, *sizes, kind, eps)
    return _total(shares[0]), _total(shares[1])
