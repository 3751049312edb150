"""Task-aligned assignment, its loss and the gradient.

Metrics are kept as logarithms, which rank alike and do not underflow.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastdet.ops.core.geometry import is_bad_label, is_object
from fastdet.ops.core.iou_variants import COMPLETE, Epsilons, IouPair

CIOU_EPSILON = 1e-7
EPSILONS = Epsilons(CIOU_EPSILON, CIOU_EPSILON, CIOU_EPSILON, CIOU_EPSILON)
# A true distance stays this far below the last bin.
BIN_MARGIN = 0.01


class Rule(NamedTuple):
    top_k: int
    second_top_k: int | None
    alpha: float
    beta: float
    min_side: float
    enlarge_below: float
    eps: float


def _candidates(points: Tensor, boxes: Tensor, rule: Rule) -> Tensor:
    """`[G,A]`: whether each point is inside each truth, once its short sides have grown."""
    low, high = boxes[:, None, :2], boxes[:, None, 2:]
    centres, is_short = (low + high) / 2, high - low < rule.enlarge_below
    low = torch.where(is_short, centres - rule.min_side / 2, low)
    high = torch.where(is_short, centres + rule.min_side / 2, high)
    return ((low < points) & (points < high)).all(2)


def _log_power(logarithms: Tensor, exponent: float) -> Tensor:
    """0 to the power of 0 is 1."""
    return exponent * (logarithms if exponent else logarithms.where(logarithms != -torch.inf, 0))


def _best(metrics: Tensor, allowed: Tensor, count: int) -> Tensor:
    """Keeps each row's `count` allowed entries of highest metric."""
    order = metrics.argsort(dim=1, descending=True, stable=True)
    allowed = allowed.gather(1, order)
    return torch.zeros_like(allowed).scatter(1, order, allowed & (allowed.cumsum(1) <= count))


def _assign_image(
    log_scores: Tensor, predicted: Tensor, points: Tensor, boxes: Tensor, rule: Rule
) -> tuple[Tensor, Tensor]:
    """From each truth's `log_scores [G,A]`: which points are its positives, and their targets."""
    candidates = _candidates(points, boxes, rule)
    overlaps = IouPair(COMPLETE, predicted, boxes[:, None], EPSILONS).value.clamp(min=0)
    metrics = _log_power(log_scores, rule.alpha) + _log_power(overlaps.log(), rule.beta)
    picked = _best(metrics, candidates & (metrics != -torch.inf), rule.top_k)
    closest = overlaps.where(candidates, -1).argmax(0) == torch.arange(len(boxes), device=boxes.device)[:, None]
    positives = torch.where(picked.sum(0) > 1, closest, picked)
    if rule.second_top_k is not None:
        positives = _best(metrics, positives, rule.second_top_k)
    metrics, overlaps = metrics.exp().where(positives, 0), overlaps.where(positives, 0)
    targets = metrics * overlaps.amax(1, keepdim=True) / (metrics.amax(1, keepdim=True) + rule.eps)
    return positives, targets.where(positives, 0).sum(0)


def _assign(
    scores: Tensor,
    logarithm: Callable[[Tensor], Tensor],
    predicted: Tensor,
    points: Tensor,
    boxes: Tensor,
    labels: Tensor,
    rule: Rule,
) -> tuple[Tensor, Tensor]:
    matches = labels.new_full(scores.shape[:2], -1)
    targets = points.new_zeros(scores.shape[:2])
    is_bad = is_bad_label(labels, scores.shape[2])
    for image, counts in enumerate(is_object(boxes, labels) & ~is_bad):
        truths = counts.nonzero()[:, 0]
        if len(truths) and len(points):
            log_scores = logarithm(scores[image].T[labels[image, truths]].to(points.dtype))
            positives, targets[image] = _assign_image(log_scores, predicted[image], points, boxes[image, truths], rule)
            matches[image] = truths[:, None].where(positives, -1).amax(0)
    return matches, targets.masked_fill(is_bad.any(1, keepdim=True), torch.nan)


@torch.no_grad()
def assign_task_aligned(
    scores: Tensor, predicted: Tensor, points: Tensor, boxes: Tensor, labels: Tensor, *rule: Any
) -> tuple[Tensor, Tensor]:
    """A bad label turns its image's targets NaN."""

    def logarithm(probabilities: Tensor) -> Tensor:
        return probabilities.where(probabilities <= 1, torch.nan).log()

    return _assign(scores, logarithm, predicted, points, boxes, labels, Rule(*rule))


def _by_side(distances: Tensor, dtype: torch.dtype) -> Tensor:
    """`[...,4,bins]`, contiguous so that no sum depends on the input's layout."""
    return distances.to(dtype).contiguous().view(*distances.shape[:-1], 4, distances.shape[-1] // 4)


def _decode(sides: Tensor) -> Tensor:
    bins = torch.arange(sides.shape[-1], device=sides.device)
    return sides[..., 0] if len(bins) == 1 else (sides.softmax(-1) * bins).sum(-1)


def _outwards(values: Tensor) -> Tensor:
    """Turns distances from a point into the corners of a box relative to it, and back."""
    return torch.cat([-values[..., :2], values[..., 2:]], dim=-1)


class _Positives:
    """The batch's positives in a row. Each is measured in strides, from its point."""

    def __init__(
        self,
        matches: Tensor,
        targets: Tensor,
        distances: Tensor,
        points: Tensor,
        strides: Tensor,
        boxes: Tensor,
        labels: Tensor,
        image_height: float,
        image_width: float,
    ) -> None:
        images, rows = self.places = (matches >= 0).nonzero(as_tuple=True)
        truths, stride = matches[images, rows], strides[rows, None]
        self.labels, self.targets = labels[images, truths], targets[images, rows]
        self.sides = _by_side(distances[images, rows], points.dtype)
        self.bins = torch.arange(self.sides.shape[-1], device=points.device)
        self.got = _decode(self.sides)
        truth = (boxes[images, truths] - points[rows].repeat(1, 2)) / stride
        self.wanted = _outwards(truth)
        self.pair = IouPair(COMPLETE, _outwards(self.got), truth, EPSILONS)
        units = [stride / size if size else torch.ones_like(stride) for size in (image_width, image_height)]
        self.l1_units = torch.cat(units * 2, dim=1)

    def wanted_distribution(self) -> Tensor:
        wanted = self.wanted.clamp(0, len(self.bins) - 1 - BIN_MARGIN)
        return (1 - (wanted[..., None] - self.bins).abs()).clamp(min=0)

    def distance_losses(self) -> Tensor:
        if len(self.bins) == 1:
            return ((self.got - self.wanted).abs() * self.l1_units).mean(1)
        shares = self.wanted_distribution()
        return (-shares * self.sides.log_softmax(2).where(shares > 0, 0)).sum(2).mean(1)

    def gradient(self, box_scale: Tensor, distance_scale: Tensor) -> Tensor:
        by_distance = _outwards(self.pair.gradient(-box_scale * self.targets))
        side_scale = (distance_scale * self.targets / 4)[:, None]
        if len(self.bins) == 1:
            return by_distance + side_scale * self.l1_units * (self.got - self.wanted).sign()
        probabilities = self.sides.softmax(2)
        of_box = by_distance[..., None] * (self.bins - self.got[..., None]) * probabilities
        return (of_box + side_scale[..., None] * (probabilities - self.wanted_distribution())).flatten(1)


def task_aligned_loss(
    distances: Tensor,
    logits: Tensor,
    points: Tensor,
    strides: Tensor,
    boxes: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    image_height: float,
    image_width: float,
    *rule: Any,
) -> tuple[Tensor, ...]:
    """The three terms, and what the gradient needs: the assignment and the divisor."""
    logits = logits.to(points.dtype).contiguous()
    predicted = points.repeat(1, 2) + _outwards(_decode(_by_side(distances, points.dtype))) * strides[:, None]
    matches, targets = _assign(logits, logsigmoid, predicted, points, boxes, labels, Rule(*rule))
    positives = _Positives(matches, targets, distances, points, strides, boxes, labels, image_height, image_width)
    normalizer = targets.sum().clamp(min=1)

    entropies = -logsigmoid(-logits)
    own_class = *positives.places, positives.labels
    entropies[own_class] -= positives.targets * logits[own_class]
    terms = (
        (1 - positives.pair.value) * positives.targets,
        entropies if class_weights is None else entropies * class_weights,
        positives.distance_losses() * positives.targets,
    )
    return *(term.sum() / normalizer for term in terms), matches, targets, normalizer


def task_aligned_loss_backward(
    box_gradient: Tensor,
    classification_gradient: Tensor,
    distance_gradient: Tensor,
    matches: Tensor,
    targets: Tensor,
    normalizer: Tensor,
    distances: Tensor,
    logits: Tensor,
    points: Tensor,
    strides: Tensor,
    boxes: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    image_height: float,
    image_width: float,
) -> tuple[Tensor, Tensor]:
    positives = _Positives(matches, targets, distances, points, strides, boxes, labels, image_height, image_width)
    distances_gradient = torch.zeros_like(distances)
    slopes = positives.gradient(box_gradient / normalizer, distance_gradient / normalizer)
    distances_gradient[positives.places] = slopes.to(distances.dtype)

    errors = logits.to(points.dtype).contiguous().sigmoid()
    errors[*positives.places, positives.labels] -= positives.targets
    scale = classification_gradient / normalizer
    return distances_gradient, (errors * (scale if class_weights is None else scale * class_weights)).to(logits.dtype)
