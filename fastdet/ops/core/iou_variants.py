"""GIoU, DIoU and CIoU of each box with the box that it broadcasts against, and the derivatives of these and the IoU.

With the hull as the smallest box around both:

    GIoU = IoU - (hull's area - union) / hull's area
    DIoU = IoU - (distance between the centres / hull's diagonal)^2
    CIoU = DIoU - alpha v,  v = 4 / pi^2 (difference of atan(width / height))^2,  alpha = v / (1 - IoU + v)

A quotient whose divisor is not above 0 counts as 0, and so does the angle of a point. The sides of an inverted box are
negative. The value and all derivatives are NaN unless both boxes are finite.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.ops.core.geometry import overlap

PLAIN, GENERALIZED, DISTANCE, COMPLETE = range(4)
ASPECT_SCALE = 4 / math.pi**2


class Epsilons(NamedTuple):
    """What is added to three divisors, and to each box's height for its area and angle."""

    of_union: float = 0.0
    of_hull: float = 0.0
    of_alpha: float = 0.0
    of_height: float = 0.0


NO_EPSILONS = Epsilons()


def _quotient_or_zero(dividend: Tensor, divisor: Tensor) -> Tensor:
    return torch.where(divisor > 0, dividend / divisor.where(divisor > 0, 1), 0)


def _sides(boxes: Tensor, height_epsilon: float) -> Tensor:
    return torch.stack([boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1] + height_epsilon], dim=-1)


def _aspect_angle(sides: Tensor) -> Tensor:
    width, height = sides.unbind(-1)
    return torch.atan(width / height.where((width != 0) | (height != 0), 1))


def _angle_gradient(sides: Tensor) -> Tensor:
    width, height = sides.unbind(-1)
    return _quotient_or_zero(torch.stack([height, -width], dim=-1), (width * width + height * height)[..., None])


def _taint(boxes: Tensor) -> Tensor:
    return torch.where(boxes.isfinite().all(-1), 0, torch.full_like(boxes[..., 0], torch.nan))


class IouPair:
    """`value` has the boxes' broadcast shape, without their last dimension."""

    def __init__(self, kind: int, a: Tensor, b: Tensor, epsilons: Epsilons = NO_EPSILONS) -> None:
        self.kind, self.a, self.b = kind, a, b
        self.sides_a, self.sides_b = _sides(a, epsilons.of_height), _sides(b, epsilons.of_height)
        self.width, self.height, intersection, _ = overlap(a, b)
        areas = self.sides_a[..., 0] * self.sides_a[..., 1] + self.sides_b[..., 0] * self.sides_b[..., 1]
        covered = areas - intersection
        self.union = torch.where(intersection > 0, covered + epsilons.of_union, 0)
        value = self.iou = _quotient_or_zero(intersection, self.union)
        if kind != PLAIN:
            self.hull_sides = torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])
            hull_width, hull_height = self.hull_sides.unbind(-1)
            if kind == GENERALIZED:
                hull = hull_width * hull_height
                excess = hull - covered
            else:
                self.shift = ((a[..., :2] + a[..., 2:]) - (b[..., :2] + b[..., 2:])) / 2
                hull = hull_width * hull_width + hull_height * hull_height
                excess = self.shift[..., 0] * self.shift[..., 0] + self.shift[..., 1] * self.shift[..., 1]
            self.hull = hull + epsilons.of_hull
            self.penalty = _quotient_or_zero(excess, self.hull)
            value = value - self.penalty
        if kind == COMPLETE:
            self.turn = _aspect_angle(self.sides_a) - _aspect_angle(self.sides_b)
            mismatch = ASPECT_SCALE * (self.turn * self.turn)
            self.alpha = _quotient_or_zero(mismatch, 1 - self.iou + mismatch + epsilons.of_alpha).detach()
            value = value - self.alpha * mismatch
        self.taint = _taint(a) + _taint(b)
        self.value = value + self.taint

    def gradient(self, upstream: Tensor) -> Tensor:
        """Of `upstream * value` for `a`, pair by pair. The formulas are symmetric: swap the boxes to get that for `b`.

        Boxes that only touch count as apart, equal edges share their derivative, and CIoU's alpha is a constant.
        """
        per_union = _quotient_or_zero(upstream, self.union)
        by_area = self.taint - per_union * self.iou
        by_hull_sides = by_shift = torch.zeros_like(self.sides_a)
        if self.kind != PLAIN:
            per_hull = _quotient_or_zero(upstream, self.hull)
            if self.kind == GENERALIZED:
                by_area = by_area + per_hull
                by_hull_sides = (per_hull * (self.penalty - 1))[..., None] * self.hull_sides.flip(-1)
            else:
                by_hull_sides = (per_hull * (2 * self.penalty))[..., None] * self.hull_sides
                by_shift = -per_hull[..., None] * self.shift
        by_intersection = torch.where(self.union > 0, per_union - by_area, 0)
        by_overlap_sides = by_intersection[..., None] * torch.stack([self.height, self.width], dim=-1)
        by_sides = by_area[..., None] * self.sides_a.flip(-1)
        if self.kind == COMPLETE:
            by_angle = upstream * (self.alpha * (self.turn * (-2 * ASPECT_SCALE)))
            by_sides = by_sides + by_angle[..., None] * _angle_gradient(self.sides_a)

        def by_outward_move(inset: Tensor) -> Tensor:
            """Of two like edges, the inner bounds the intersection and the outer the hull."""
            shared = (by_overlap_sides + by_hull_sides) / 2
            return by_sides + torch.where(inset > 0, by_overlap_sides, torch.where(inset < 0, by_hull_sides, shared))

        low, high = self.a[..., :2] - self.b[..., :2], self.b[..., 2:] - self.a[..., 2:]
        return torch.cat([by_shift - by_outward_move(low), by_shift + by_outward_move(high)], dim=-1)
