"""1 - GIoU, 1 - DIoU and 1 - CIoU, as formulas for the elementwise driver."""

from functools import partial

import triton.language as tl

from fastdet.ops.core.triton.box_math import join_columns, split_columns
from fastdet.ops.core.triton.elementwise import launch_backward, launch_loss, write_gradients, write_losses
from fastdet.ops.core.triton.iou_variants import box_gradient, iou_variant, iou_with_partials, measure
from fastdet.ops.core.triton.launch import device_function, kernel
from fastdet.ops.core.triton.strides import Strided


@device_function
def _measure_both(first: tl.tensor, second: tl.tensor, settings: tl.tuple) -> tl.tuple:
    eps, alpha_eps = tl.full((), settings[1], first.dtype), tl.full((), settings[2], first.dtype)
    a, b = measure(split_columns(first), settings[0], 0.0), measure(split_columns(second), settings[0], 0.0)
    return a, b, (eps, eps, alpha_eps)


@device_function
def _loss(first: tl.tensor, second: tl.tensor, settings: tl.tuple) -> tl.tensor:
    a, b, epsilons = _measure_both(first, second, settings)
    return 1 - iou_variant(a, b, settings[0], epsilons)


@device_function
def _loss_gradients(first: tl.tensor, second: tl.tensor, upstream: tl.tensor, settings: tl.tuple) -> tl.tuple:
    a, b, epsilons = _measure_both(first, second, settings)
    _, by_a, by_b = iou_with_partials(a, b, settings[0], epsilons, -upstream)
    by_first, by_second = (
        join_columns(box_gradient(a, by_a, settings[0])),
        join_columns(box_gradient(b, by_b, settings[0])),
    )
    return tl.reshape(by_first, first.shape), tl.reshape(by_second, first.shape)


@kernel(warps=4)
def _iou_losses(
    boxes1: Strided,
    boxes2: Strided,
    losses: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    kind: tl.int32,
    eps: tl.float64,
    alpha_eps: tl.float64,
) -> None:
    write_losses(_loss, 4, (boxes1, boxes2, losses, sums), (count, rows, columns), (kind, eps, alpha_eps))


@kernel(warps=4)
def _iou_loss_gradients(
    upstream: tl.tensor,
    boxes1: Strided,
    boxes2: Strided,
    gradient1: tl.tensor,
    gradient2: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    upstream_step: tl.int32,
    scale: tl.float64,
    kind: tl.int32,
    eps: tl.float64,
    alpha_eps: tl.float64,
) -> None:
    arrays, sizes = (upstream, boxes1, boxes2, gradient1, gradient2), (count, rows, columns, upstream_step, scale)
    write_gradients(_loss_gradients, 4, arrays, sizes, (kind, eps, alpha_eps))


box_iou_loss = partial(launch_loss, _iou_losses, 4)
box_iou_loss_backward = partial(launch_backward, _iou_loss_gradients, 4)
