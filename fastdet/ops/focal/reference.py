"""The focal loss and its gradient."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastdet.ops.core.elementwise import reference_backward, reference_loss

# An anchor's class is a column of the logits, -1 for background, or this.
IGNORED = -2
# Long before -log(p) reaches this, the loss is 0. The cap keeps a gamma of 0 from meeting an infinity.
MOST_SURPRISE = 1000


def class_weights(alpha: float) -> tuple[float, float]:
    """Of a target of 1, and of 0."""
    return (1.0, 1.0) if alpha < 0 else (alpha, 1 - alpha)


def _terms(logits: Tensor, classes: Tensor, alpha: float, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """Which targets are 1, the logits of the wrong answers, and each one's weight times `(1 - p_t) ** gamma`."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    positive = classes[..., None] == torch.arange(logits.shape[2], device=logits.device)
    wrong = torch.where(positive, -logits, logits)
    focus = (gamma * logsigmoid(wrong).clamp(min=-MOST_SURPRISE)).exp()
    positive_weight, negative_weight = class_weights(alpha)
    return positive, wrong, torch.where(positive, focus * positive_weight, focus * negative_weight)


def _masked(values: Tensor, classes: Tensor, columns: int) -> Tensor:
    """0 for ignored anchors, and NaN for those with a bad class."""
    return values.masked_fill(classes == IGNORED, 0).masked_fill((classes < IGNORED) | (classes >= columns), torch.nan)


def focal_loss(logits: Tensor, classes: Tensor, alpha: float, gamma: float) -> Tensor:
    _, wrong, weights = _terms(logits, classes, alpha, gamma)
    return _masked((weights * -logsigmoid(-wrong)).sum(2), classes, logits.shape[2]).sum(1)


def focal_loss_backward(gradient: Tensor, logits: Tensor, classes: Tensor, alpha: float, gamma: float) -> Tensor:
    positive, wrong, weights = _terms(logits, classes, alpha, gamma)
    slopes = weights * (wrong.sigmoid() - gamma * (-wrong).sigmoid() * logsigmoid(-wrong))
    slopes = torch.where(positive, -slopes, slopes) * gradient[:, None, None]
    return _masked(slopes, classes[..., None], logits.shape[2]).to(logits.dtype)


class _DenseTerms:
    """Of logits against targets in 0..1. Each is a blend of two that are accurate however small, so nothing cancels."""

    def __init__(self, alpha: float, gamma: float, logits: Tensor, targets: Tensor) -> None:
        self.gamma, self.logits, self.targets = gamma, logits, targets
        self.p, self.not_p, self.rest = logits.sigmoid(), (-logits).sigmoid(), 1 - targets
        self.miss = self.p * self.rest + self.not_p * targets  # 1 - p_t
        self.vanishes = self.miss < torch.finfo(logits.dtype).tiny
        self.focus = (self.miss if gamma == 2 else self.miss.clamp(max=1).masked_fill(self.vanishes, 0)) ** gamma
        self.entropy = -(logsigmoid(-logits) * self.rest + logsigmoid(logits) * targets)
        self.weights = class_weights(alpha)
        self.weight = targets * self.weights[0] + self.rest * self.weights[1]

    def loss(self) -> Tensor:
        return self.weight * (self.focus * self.entropy)

    def gradients(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        p, not_p, rest, focus = self.p, self.not_p, self.rest, self.focus
        if self.gamma == 2:
            by_miss = 2 * self.miss * self.entropy
        else:
            by_miss = self.gamma * (focus * (self.entropy / self.miss)).masked_fill(self.vanishes, 0)
        by_logit = focus * (p * rest - not_p * self.targets) + by_miss * ((rest - self.targets) * (p * not_p))
        by_weight = focus * self.entropy * (self.weights[0] - self.weights[1])
        by_target = self.weight * (by_miss * (not_p - p) - focus * self.logits) + by_weight
        return upstream * (self.weight * by_logit), upstream * by_target


def sigmoid_focal_loss(inputs: Tensor, targets: Tensor, reduction: int, alpha: float, gamma: float) -> Tensor:
    return reference_loss(lambda *both: _DenseTerms(alpha, gamma, *both).loss(), inputs, targets, reduction)


def sigmoid_focal_loss_backward(
    upstream: Tensor, inputs: Tensor, targets: Tensor, for_second: bool, reduction: int, alpha: float, gamma: float
) -> tuple[Tensor, Tensor]:
    def gradients(logits: Tensor, wanted: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return _DenseTerms(alpha, gamma, logits, wanted).gradients(weights)

    return reference_backward(gradients, 1, upstream, inputs, targets, for_second, reduction)
