"""The IoU of rotated boxes in float64, step for step as in `reference.py`.

A rectangle is a tuple of six tensors: the centre, half the width and height, and the cosine and sine.
"""

import math

import triton.language as tl

from fastdet.ops.core.triton.launch import device_function
from fastdet.ops.rotated import reference

FIELDS = tl.constexpr(len(reference.Rectangle._fields))
FARTHEST, ROUNDER = tl.constexpr(reference.FARTHEST), tl.constexpr(reference.ROUNDER)
LEAST_SLOPE, RADIANS = tl.constexpr(reference.LEAST_SLOPE), tl.constexpr(math.pi / 180)
# See `core` in csrc/ops/rotated/geometry.h.
SLACK, MARGIN, NEEDLE = tl.constexpr(0.01), tl.constexpr(2.0**-30), tl.constexpr(1e-11)
# Bounds are cut to a finite float32, because suppression drops a box that is not finite.
MOST_EDGE = tl.constexpr(2.0**127)


@device_function
def _without_half_turns(degrees: tl.tensor) -> tl.tensor:
    for step in tl.static_range(7):
        is_huge = tl.abs(degrees) >= tl.full((), 2.0 ** ((768 >> step) + 54), tl.float64)
        degrees = tl.where(is_huge, degrees * tl.full((), 0.5 ** (768 >> step), tl.float64), degrees)
    for step in tl.static_range(2):
        turns = degrees * tl.full((), 1 / (180 << (24 - 24 * step)), tl.float64)
        degrees -= ((turns + ROUNDER) - ROUNDER) * tl.full((), 180.0 * (1 << (24 - 24 * step)), tl.float64)
    return degrees


@device_function
def rectangle(x: tl.tensor, y: tl.tensor, width: tl.tensor, height: tl.tensor, degrees: tl.tensor) -> tl.tuple:
    farthest = tl.full((), FARTHEST, tl.float64)
    counts = (tl.abs(x) < farthest) & (tl.abs(y) < farthest) & (degrees - degrees == 0)
    counts &= (width > 0) & (width < farthest) & (height > 0) & (height < farthest)
    degrees = _without_half_turns(tl.where(counts, degrees, 0.0))
    quarter_turn = tl.where(degrees > 45, 90, tl.where(degrees <= -45, -90, 0))
    radians = (degrees - quarter_turn.to(tl.float64)) * tl.full((), RADIANS, tl.float64)
    square = radians * radians
    cos = tl.full(x.shape, 1, tl.float64)
    sin = cos
    for power in tl.static_range(16, 0, -2):
        cos = 1 - cos * (square * tl.full((), 1 / (power * (power - 1)), tl.float64))
        sin = 1 - sin * (square * tl.full((), 1 / (power * (power + 1)), tl.float64))
    half_width = tl.where(counts, tl.where(quarter_turn == 0, width, height) * 0.5, 0.0)
    half_height = tl.where(counts, tl.where(quarter_turn == 0, height, width) * 0.5, 0.0)
    return tl.where(counts, x, 0.0), tl.where(counts, y, 0.0), half_width, half_height, cos, sin * radians


@device_function
def load_rectangle(array: tl.tensor, row: tl.tensor) -> tl.tuple:
    first = array + row * FIELDS
    return (
        tl.load(first),
        tl.load(first + 1),
        tl.load(first + 2),
        tl.load(first + 3),
        tl.load(first + 4),
        tl.load(first + 5),
    )


@device_function
def _shared_with_hull(
    box: tl.tuple, other: tl.tuple, x: tl.tensor, y: tl.tensor, cos: tl.tensor, sin: tl.tensor
) -> tl.tensor:
    reach_x, reach_y = other[2] * cos + other[3] * sin, other[2] * sin + other[3] * cos
    width = tl.maximum(tl.minimum(x + reach_x, box[2]) - tl.maximum(x - reach_x, -box[2]), 0.0)
    return width * tl.maximum(tl.minimum(y + reach_y, box[3]) - tl.maximum(y - reach_y, -box[3]), 0.0)


@device_function
def _under(box: tl.tuple, x: tl.tensor, y: tl.tensor, edge: tl.tuple) -> tl.tensor:
    half_length, cos, sin, secant, cosecant = edge
    right, top = box[2], box[3]
    left, bottom, back = -right, -top, -half_length
    start = tl.minimum(tl.maximum((left - x) * secant, back), half_length)
    end = tl.minimum(tl.maximum((right - x) * secant, back), half_length)
    enters = tl.minimum(tl.maximum((bottom - y) * cosecant, start), end)
    leaves = tl.minimum(tl.maximum((top - y) * cosecant, start), end)
    low = tl.minimum(tl.maximum(y + start * sin, bottom), top)
    high = tl.minimum(tl.maximum(y + end * sin, bottom), top)
    return (low * (end - start) + (high - low) * (end - (enters + leaves) * 0.5)) * cos


@device_function
def iou(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    dx, dy = b[0] - a[0], b[1] - a[1]
    x, y, sin = dx * a[4] - dy * a[5], dx * a[5] + dy * a[4], b[4] * a[5] - b[5] * a[4]
    cos = tl.where(sin == 0, 1.0, tl.maximum(b[4] * a[4] + b[5] * a[5], 0.0))
    y, sin = tl.where(sin < 0, -y, y), tl.abs(sin)
    most_shared = tl.minimum(
        _shared_with_hull(a, b, x, y, cos, sin),
        _shared_with_hull(b, a, dx * b[4] - dy * b[5], dx * b[5] + dy * b[4], cos, sin),
    )
    secant, cosecant = 1 / tl.maximum(cos, LEAST_SLOPE), 1 / tl.maximum(sin, LEAST_SLOPE)
    width, height = b[2], b[3]
    along, across = (width, cos, sin, secant, cosecant), (height, sin, cos, cosecant, secant)
    first = _under(a, x - height * sin, y + height * cos, along) - _under(a, x + height * sin, y - height * cos, along)
    second = _under(a, x - width * cos, width * sin - y, across) - _under(
        a, x + width * cos, -(y + width * sin), across
    )
    shared = tl.minimum(first + second, most_shared)
    union = ((a[2] + a[2]) * (a[3] + a[3]) + (width + width) * (height + height)) - shared
    # A dividend of 0 would send the GPU down its slow path for division.
    return tl.where(shared > 0, tl.where(shared > 0, shared, 1.0) / union, 0.0)


@device_function
def core(box: tl.tuple, threshold: tl.tensor) -> tl.tuple:
    """What another's hull must touch for an IoU above the threshold, in that one's dtype. For 0 it is the hull."""
    scale = 1 - 2 * tl.minimum(tl.maximum(threshold.to(tl.float64) - SLACK, 0.0), 0.5 - SLACK)
    sin, size = tl.abs(box[5]), box[2] + box[3]
    margin = tl.where(tl.minimum(box[2], box[3]) < size * NEEDLE, float("inf"), size * MARGIN)
    margin = tl.where(size > 0, margin, float("-inf"))
    x, y = (box[2] * box[4] + box[3] * sin) * scale + margin, (box[2] * sin + box[3] * box[4]) * scale + margin
    return (
        tl.minimum(tl.maximum(box[0] - x, -MOST_EDGE), MOST_EDGE).to(threshold.dtype),
        tl.minimum(tl.maximum(box[1] - y, -MOST_EDGE), MOST_EDGE).to(threshold.dtype),
        tl.minimum(tl.maximum(box[0] + x, -MOST_EDGE), MOST_EDGE).to(threshold.dtype),
        tl.minimum(tl.maximum(box[1] + y, -MOST_EDGE), MOST_EDGE).to(threshold.dtype),
    )
