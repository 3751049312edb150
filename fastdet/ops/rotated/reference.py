"""The exact IoU of rotated boxes, and NMS by it.

In the first box's own frame, clamp every point of the second's outline into the first. The clamped outline encloses
just what the two share, so that area is the integral of `y dx` around it: one closed formula for each edge. No crossing
points are collected, sorted or compared with a tolerance, and the result is continuous in the inputs, so boxes that
coincide or touch are no special case.

The error is about 1e-16 times a box's length over its width, which is why all dtypes are widened to float64. Only
IEEE operations are used, even for the sine and cosine, so that every backend can give the same bits.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.ops.suppression import reference as suppression

# Within this, no step overflows.
FARTHEST = 1e150
# Adding and subtracting this rounds to an integer.
ROUNDER = 1.5 * 2**52
# Stands in for a cosine or sine of 0 as a divisor.
LEAST_SLOPE = 2.0**-100


class Rectangle(NamedTuple):
    """The width lies along `(cos, -sin)`, within 45 degrees of the x axis. A box that overlaps nothing has no size."""

    x: Tensor
    y: Tensor
    half_width: Tensor
    half_height: Tensor
    cos: Tensor
    sin: Tensor

    def area(self) -> Tensor:
        return (self.half_width + self.half_width) * (self.half_height + self.half_height)


def _without_half_turns(degrees: Tensor) -> Tensor:
    """The same angle in about -90..90. Every step is exact."""
    # 45 divides 2^12 - 1, so two multiples of 4 whose ratio is a power of 2^12 differ by a multiple of 180.
    for bits in (768, 384, 192, 96, 48, 24, 12):
        degrees = torch.where(degrees.abs() >= 2.0 ** (bits + 54), degrees * 2.0**-bits, degrees)
    for period in (180.0 * 2**24, 180.0):
        degrees = degrees - ((degrees * (1 / period) + ROUNDER) - ROUNDER) * period
    return degrees


def _rectangle(boxes: Tensor) -> Rectangle:
    boxes = boxes.double()
    counts = (boxes[..., :4].abs() < FARTHEST).all(-1) & (boxes[..., 2:4] > 0).all(-1) & boxes[..., 4].isfinite()
    x, y, width, height, degrees = boxes.where(counts[..., None], 0).unbind(-1)
    degrees = _without_half_turns(degrees)
    quarter_turn = torch.where(degrees > 45, 90, torch.where(degrees <= -45, -90, 0))
    radians = (degrees - quarter_turn) * (math.pi / 180)
    square = radians * radians
    cos = sin = torch.ones_like(radians)
    for power in range(16, 0, -2):  # Taylor's series
        cos = 1 - cos * (square * (1 / (power * (power - 1))))
        sin = 1 - sin * (square * (1 / (power * (power + 1))))
    along, across = width.where(quarter_turn == 0, height), height.where(quarter_turn == 0, width)
    return Rectangle(x, y, along * 0.5, across * 0.5, cos, sin * radians)


def _shared_with_hull(box: Rectangle, other: Rectangle, x: Tensor, y: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The area that `box` shares with the hull, in its own frame, of the other at `(x, y)`."""

    def length(half: Tensor, centre: Tensor, reach: Tensor) -> Tensor:
        return ((centre + reach).minimum(half) - (centre - reach).maximum(-half)).clamp(min=0)

    width = length(box.half_width, x, other.half_width * cos + other.half_height * sin)
    return width * length(box.half_height, y, other.half_width * sin + other.half_height * cos)


def _under(box: Rectangle, x: Tensor, y: Tensor, half_length: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The integral of `y dx` along a rising edge whose middle is at `(x, y)`, once it is clamped into the box.

    From `start` to `end` along it, the edge is between the box's sides. Clamped, it is level at `low` until it `enters`
    the box, rises until it `leaves`, and is then level at `high`.
    """
    right, top = box.half_width, box.half_height
    secant, cosecant = cos.clamp(min=LEAST_SLOPE).reciprocal(), sin.clamp(min=LEAST_SLOPE).reciprocal()
    start, end = (((side - x) * secant).clamp(-half_length, half_length) for side in (-right, right))
    enters, leaves = (((side - y) * cosecant).clamp(start, end) for side in (-top, top))
    low, high = ((y + distance * sin).clamp(-top, top) for distance in (start, end))
    return (low * (end - start) + (high - low) * (end - (enters + leaves) * 0.5)) * cos


def paired_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    if boxes1.is_mps:  # which has no float64
        return paired_iou(boxes1.cpu(), boxes2.cpu()).to(boxes1.device)
    a, b = _rectangle(boxes1), _rectangle(boxes2)
    dx, dy = b.x - a.x, b.y - a.y
    x, y, sin = dx * a.cos - dy * a.sin, dx * a.sin + dy * a.cos, b.cos * a.sin - b.sin * a.cos
    cos = torch.where(sin == 0, 1, (b.cos * a.cos + b.sin * a.sin).clamp(min=0))
    # Mirrored, so that the second box's width points up and to the right.
    y, sin = torch.where(sin < 0, -y, y), sin.abs()
    # This bound makes the IoU exactly 0 for boxes that are apart, and never above 1.
    most_shared = torch.minimum(
        _shared_with_hull(a, b, x, y, cos, sin),
        _shared_with_hull(b, a, dx * b.cos - dy * b.sin, dx * b.sin + dy * b.cos, cos, sin),
    )
    width, height = b.half_width, b.half_height
    along, across = (width, cos, sin), (height, sin, cos)
    first = _under(a, x - height * sin, y + height * cos, *along) - _under(
        a, x + height * sin, y - height * cos, *along
    )
    # The other two edges fall, so they are mirrored again.
    second = _under(a, x - width * cos, width * sin - y, *across) - _under(
        a, x + width * cos, -(y + width * sin), *across
    )
    shared = torch.minimum(first + second, most_shared)
    return torch.where(shared > 0, shared / ((a.area() + b.area()) - shared), 0).to(boxes1.dtype)


def rotated_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return paired_iou(boxes1.unsqueeze(-2), boxes2.unsqueeze(-3))


def rotated_nms(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float) -> Tensor:
    return suppression.nms(boxes, scores, groups, iou_threshold, paired_iou)
