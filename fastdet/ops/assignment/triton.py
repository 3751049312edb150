"""Each operator is one launch, with a program for each problem.

`match_queries` works out a row of costs when the search needs it, which is about once for a trained network.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.assignment import reference
from fastdet.ops.assignment.triton_solver import WARPS, allocate_state, solve
from fastdet.ops.core.triton.box_math import corners, divide, load_box
from fastdet.ops.core.triton.iou_variants import GENERALIZED, iou_with_partials, measure
from fastdet.ops.core.triton.launch import device_function, kernel
from fastdet.ops.core.triton.logistic import logistic
from fastdet.ops.core.triton.softmax import softmax_terms
from fastdet.ops.core.triton.strides import Strided, locate_image, locate_rows

FOCAL_EPSILON = tl.constexpr(reference.FOCAL_EPSILON)
SOFTMAX_ROWS = tl.constexpr(128)


@device_function
def _stored_cost(source: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    cost, row_step, column_step = source[0]
    value = tl.load(cost + row * row_step + column * column_step, mask)
    return value if value.dtype == tl.float64 else value.to(tl.float32)


@device_function
def _is_counted(source: tl.tuple, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    _cost, count = source
    return mask & (column < count)


@kernel(warps=WARPS)
def _assign(
    cost: Strided,
    reals: tl.tensor,
    indices: tl.tensor,
    result: tl.tensor,
    counts: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
) -> None:
    count = columns if counts is None else tl.load(counts + tl.program_id(0))
    source = locate_image(cost, tl.program_id(0).to(tl.int64), rows, columns), count
    solve(_stored_cost, _is_counted, source, (reals, indices, result), rows, columns)


def linear_assignment(cost: Tensor, counts: Tensor | None) -> Tensor:
    batch, rows, columns = cost.shape
    result = cost.new_empty((batch, columns), dtype=torch.int64)
    if result.numel() > 0:
        _assign(batch, (cost, *allocate_state(cost, batch, rows, columns), result, counts), rows, columns)
    return result


@device_function
def _focal_cost(logit: tl.tensor, alpha: tl.tensor, gamma: tl.tensor) -> tl.tensor:
    present, absent, _softplus, _softplus_of_negated = logistic(logit)
    present_power, absent_power = present * present, absent * absent
    if gamma != 2:
        present_power = tl.where(gamma > 0, tl.exp(gamma * tl.log(present)), 1.0)
        absent_power = tl.where(gamma > 0, tl.exp(gamma * tl.log(absent)), 1.0)
    epsilon = tl.full((), FOCAL_EPSILON, logit.dtype)
    return (1 - alpha) * present_power * tl.log(absent + epsilon) - alpha * absent_power * tl.log(present + epsilon)


@device_function
def _in_both_formats(row: tl.tuple, is_centred: tl.tensor) -> tl.tuple:
    """As centre and size, and measured for the GIoU."""
    centred, box = row, row
    if is_centred:
        box = corners(row)
    else:
        centred = (row[0] + row[2]) * 0.5, (row[1] + row[3]) * 0.5, row[2] - row[0], row[3] - row[1]
    return centred, measure(box, GENERALIZED, 0.0)


@device_function
def _pair_cost(source: tl.tuple, query: tl.tensor, truth: tl.tensor, mask: tl.tensor) -> tl.tensor:
    labels, boxes, outputs, softmaxes, sizes, settings = source
    queries, classes = sizes
    is_centred, is_focal, class_weight, l1_weight, giou_weight, alpha, gamma = settings
    first_logit, logit_row_step, class_step = outputs[0]
    first_box, box_step, coordinate_step = outputs[1]
    dtype: tl.constexpr = boxes.dtype.element_ty

    label = tl.load(labels + truth, mask, -1)
    is_class = (label >= 0) & (label < classes)
    logit = tl.load(first_logit + query * logit_row_step + label * class_step, is_class).to(dtype)
    logit = tl.where(is_class, logit, float("nan"))
    if is_focal:
        class_cost = _focal_cost(logit, alpha, gamma)
    else:
        peak, total = tl.load(softmaxes + query, mask, 0.0), tl.load(softmaxes + queries + query, mask, 1.0)
        class_cost = -divide(tl.exp(logit - peak), total)

    a, measured_a = _in_both_formats(load_box(first_box + query * box_step, mask, coordinate_step), is_centred)
    b, measured_b = _in_both_formats(load_box(boxes + 4 * truth.to(tl.int64), mask), is_centred)
    l1 = (tl.abs(a[0] - b[0]) + tl.abs(a[1] - b[1])) + (tl.abs(a[2] - b[2]) + tl.abs(a[3] - b[3]))
    giou = iou_with_partials(measured_a, measured_b, GENERALIZED, (0.0, 0.0, 0.0), l1)[0]
    return (l1_weight * l1 + class_weight * class_cost) - giou_weight * giou


@device_function
def _is_truth(source: tl.tuple, truth: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(source[0] + truth, mask, -1) != -1


@kernel(warps=WARPS)
def _match(
    logits: Strided,
    predicted: Strided,
    boxes: tl.tensor,
    labels: tl.tensor,
    softmaxes: tl.tensor,
    reals: tl.tensor,
    indices: tl.tensor,
    result: tl.tensor,
    batch: tl.int32,
    queries: tl.int32,
    classes: tl.int32,
    truths: tl.int32,
    centred: tl.int32,
    focal: tl.int32,
    class_weight: tl.float64,
    l1_weight: tl.float64,
    giou_weight: tl.float64,
    alpha: tl.float64,
    gamma: tl.float64,
) -> None:
    problem = tl.program_id(0).to(tl.int64)
    dtype: tl.constexpr = boxes.dtype.element_ty
    if focal == 0:
        softmaxes += problem * 2 * queries
        start = 0
        while start < queries:
            query = start + tl.arange(0, SOFTMAX_ROWS)
            inside = query < queries
            peak, total = softmax_terms(locate_rows(logits, problem, query, queries, classes), inside, classes, dtype)
            tl.store(softmaxes + query, peak, inside)
            tl.store(softmaxes + queries + query, total, inside)
            start += SOFTMAX_ROWS
        tl.debug_barrier()

    settings = (
        centred != 0,
        focal != 0,
        tl.full((), class_weight, dtype),
        tl.full((), l1_weight, dtype),
        tl.full((), giou_weight, dtype),
        tl.full((), alpha, dtype),
        tl.full((), gamma, dtype),
    )
    first_truth = problem % batch * truths
    outputs = locate_image(logits, problem, queries, classes), locate_image(predicted, problem, queries, 4)
    source = labels + first_truth, boxes + 4 * first_truth, outputs, softmaxes, (queries, classes), settings
    solve(_pair_cost, _is_truth, source, (reals, indices, result), queries, truths)


def match_queries(
    logits: Tensor, predicted: Tensor, boxes: Tensor, labels: Tensor, centred: bool, focal: bool, *settings: float
) -> Tensor:
    *leading, queries, classes = logits.shape
    batch, truths = labels.shape
    result = labels.new_empty((*leading, truths))
    if result.numel() > 0:
        problems = result.numel() // truths
        softmaxes = boxes.new_empty(1 if focal else problems * 2 * queries)
        state = allocate_state(boxes, problems, queries, truths)
        tensors = logits, predicted, boxes, labels, softmaxes, *state, result
        _match(problems, tensors, batch, queries, classes, truths, int(centred), int(focal), *settings)
    return result
