"""The focal loss and its gradient."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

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
