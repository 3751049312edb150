"""GIoU, DIoU and CIoU, and the derivatives of these and the IoU, as `core/iou_variants.py` states them.

`kind` may be a constant or a run-time number. `epsilons` are those of the union, the hull and alpha, in the boxes'
dtype or as 0.0.

    a, b = measure(predicted, kind, 0.0), measure(truth, kind, 0.0)
    value, by_a, by_b = iou_with_partials(a, b, kind, epsilons, upstream)
    gradient = box_gradient(a, by_a, kind)
"""

import math

import triton.language as tl

from fastdet.ops.core import iou_variants
from fastdet.ops.core.triton.box_math import divide, nan_unless_finite
from fastdet.ops.core.triton.launch import device_function

PLAIN, GENERALIZED = tl.constexpr(iou_variants.PLAIN), tl.constexpr(iou_variants.GENERALIZED)
DISTANCE, COMPLETE = tl.constexpr(iou_variants.DISTANCE), tl.constexpr(iou_variants.COMPLETE)
ASPECT_SCALE = tl.constexpr(iou_variants.ASPECT_SCALE)
EIGHTH_TURN, TANGENT_BOUND = tl.constexpr(math.pi / 4), tl.constexpr(math.sqrt(2) - 1)


@device_function
def _quotient_or_zero(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    # A 0 on either side would send the GPU down its slow path for division.
    counts = divisor > 0
    return tl.where(counts, divide(tl.where(counts, dividend, 1.0), tl.where(counts, divisor, 1.0)), 0.0)


@device_function
def _arctangent_series(tangent: tl.tensor, terms: tl.constexpr) -> tl.tensor:
    square = tangent * tangent
    series = tl.full((), 1.0 / (2 * terms - 1), tangent.dtype)
    for term in tl.static_range(terms - 2, 0, -1):
        series = tl.full((), 1.0 / (2 * term + 1), tangent.dtype) - series * square
    return tangent - tangent * (series * square)


@device_function
def _aspect_angle(width: tl.tensor, height: tl.tensor) -> tl.tensor:
    """atan(width / height). Turning by 0, 45 or 90 degrees brings the tangent near 0, where the series is short."""
    rise, run = tl.abs(width), tl.abs(height)
    bound, eighth = tl.full((), TANGENT_BOUND, width.dtype), tl.full((), EIGHTH_TURN, width.dtype)
    is_steep, is_flat = rise * bound > run, rise <= run * bound
    turned_rise = tl.where(is_flat, rise, tl.where(is_steep, -run, rise - run))
    turned_run = tl.where(is_flat, run, tl.where(is_steep, rise, rise + run))
    tangent = _quotient_or_zero(turned_rise, turned_run)
    rest = _arctangent_series(tangent, 9) if width.dtype == tl.float32 else _arctangent_series(tangent, 20)
    angle = tl.where(is_flat, 0.0, tl.where(is_steep, eighth + eighth, eighth)) + rest
    return tl.where(tl.where(height < 0, -width, width) < 0, -angle, angle)


@device_function
def measure(box: tl.tuple, kind: tl.tensor, height_epsilon: tl.tensor) -> tl.tuple:
    """The box, its width, height and angle, and 0, or NaN if it is not finite."""
    width, height = box[2] - box[0], (box[3] - box[1]) + height_epsilon
    taint = nan_unless_finite(box)
    angle = _aspect_angle(width, height) if kind == COMPLETE else taint
    return box, width, height, angle, taint


@device_function
def _by_edge(first: tl.tensor, second: tl.tensor, of_lower: tl.tensor, of_higher: tl.tensor) -> tl.tuple:
    """Of two like edges, the inner bounds the intersection and the outer the hull. Equal edges share both."""
    shared = (of_lower + of_higher) * 0.5
    is_lower, is_higher = first < second, first > second
    return (
        tl.where(is_lower, of_lower, tl.where(is_higher, of_higher, shared)),
        tl.where(is_lower, of_higher, tl.where(is_higher, of_lower, shared)),
    )


@device_function
def iou_with_partials(
    first: tl.tuple, second: tl.tuple, kind: tl.tensor, epsilons: tl.tuple, upstream: tl.tensor
) -> tl.tuple:
    """The value for two measured boxes, and for each the derivatives of `upstream * value` by its four edges, its area
    and its angle. Those add up over a box's pairs. The compiler drops whatever goes unused."""
    a, width_a, height_a, angle_a, taint_a = first
    b, width_b, height_b, angle_b, taint_b = second
    taint = taint_a + taint_b
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    intersection = width * height
    covered = (width_a * height_a + width_b * height_b) - intersection
    union = tl.where(intersection > 0, covered + epsilons[0], 0.0)
    iou = _quotient_or_zero(intersection, union)
    per_union = _quotient_or_zero(upstream, union)
    value, by_area = iou, taint - per_union * iou
    zero = tl.full(iou.shape, 0, iou.dtype)
    by_hull_width, by_hull_height, x, y, by_angle = zero, zero, zero, zero, zero
    if kind != PLAIN:
        hull_width = tl.maximum(a[2], b[2]) - tl.minimum(a[0], b[0])
        hull_height = tl.maximum(a[3], b[3]) - tl.minimum(a[1], b[1])
        if kind == GENERALIZED:
            hull_area = hull_width * hull_height
            hull = hull_area + epsilons[1]
            penalty, per_hull = _quotient_or_zero(hull_area - covered, hull), _quotient_or_zero(upstream, hull)
            by_area += per_hull
            by_hull = per_hull * (penalty - 1)
            by_hull_width, by_hull_height = by_hull * hull_height, by_hull * hull_width
        else:
            shift_x, shift_y = ((a[0] + a[2]) - (b[0] + b[2])) * 0.5, ((a[1] + a[3]) - (b[1] + b[3])) * 0.5
            hull = (hull_width * hull_width + hull_height * hull_height) + epsilons[1]
            penalty = _quotient_or_zero(shift_x * shift_x + shift_y * shift_y, hull)
            per_hull = _quotient_or_zero(upstream, hull)
            by_hull = per_hull * (penalty + penalty)
            by_hull_width, by_hull_height = by_hull * hull_width, by_hull * hull_height
            x, y = per_hull * shift_x, per_hull * shift_y
        value -= penalty
    if kind == COMPLETE:
        scale, turn = tl.full((), ASPECT_SCALE, iou.dtype), angle_a - angle_b
        mismatch = scale * (turn * turn)
        alpha = _quotient_or_zero(mismatch, ((1 - iou) + mismatch) + epsilons[2])
        value -= alpha * mismatch
        by_angle = upstream * (alpha * (turn * (-2 * scale)))

    by_intersection = tl.where(union > 0, per_union - by_area, 0.0)
    by_width, by_height = by_intersection * height, by_intersection * width
    x1, y1 = _by_edge(a[0], b[0], -by_hull_width, -by_width), _by_edge(a[1], b[1], -by_hull_height, -by_height)
    x2, y2 = _by_edge(a[2], b[2], by_width, by_hull_width), _by_edge(a[3], b[3], by_height, by_hull_height)
    by_first = (x1[0] - x, y1[0] - y, x2[0] - x, y2[0] - y, by_area, by_angle)
    by_second = (x1[1] + x, y1[1] + y, x2[1] + x, y2[1] + y, by_area, -by_angle)
    return value + taint, by_first, by_second


@device_function
def iou_variant(first: tl.tuple, second: tl.tuple, kind: tl.tensor, epsilons: tl.tuple) -> tl.tensor:
    """The value alone."""
    return iou_with_partials(first, second, kind, epsilons, first[1])[0]


@device_function
def box_gradient(measured: tl.tuple, partials: tl.tuple, kind: tl.tensor) -> tl.tuple:
    width, height = measured[1], measured[2]
    by_width, by_height = partials[4] * height, partials[4] * width
    if kind == COMPLETE:
        diagonal = width * width + height * height
        by_width += partials[5] * _quotient_or_zero(height, diagonal)
        by_height -= partials[5] * _quotient_or_zero(width, diagonal)
    return partials[0] - by_width, partials[1] - by_height, partials[2] + by_width, partials[3] + by_height
