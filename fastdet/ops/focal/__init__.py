"""The focal loss (Lin et al. 2017, arXiv:1708.02002)."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops.core.autograd import Gradient, no_second_derivative
from fastdet.ops.core.checks import LABELS, check_beside, check_size, compute_dtype, number, shape_of, shape_with
from fastdet.ops.core.dispatch import Operator
from fastdet.ops.core.elementwise import elementwise_operator, reduction_code
from fastdet.ops.core.labels import check_label_range
from fastdet.ops.core.tracing import is_scripting
from fastdet.ops.core.vmap import Batched
from fastdet.ops.focal.reference import IGNORED

__all__ = ["focal_loss", "sigmoid_focal_loss"]

# Far past any use, and small enough that no product with it overflows.
LARGEST_GAMMA = 1e6


def check_settings(alpha: float, gamma: float) -> tuple[float, float]:
    alpha = number("alpha", alpha)
    if not (0 <= alpha <= 1 or alpha == -1):
        raise ValueError(f"alpha must be in 0..1, or -1 for no weighting, got {alpha}")
    return alpha, number("gamma", gamma, 0, LARGEST_GAMMA)


def _prepare(logits: Tensor, classes: Tensor, alpha: float, gamma: float) -> tuple[Any, ...]:
    batch, anchors, columns = shape_with("logits", logits, ("B", "A", "C"))
    check_size("logits", anchors * columns, "scores in an image")
    check_beside("classes", classes, (batch, anchors), logits, LABELS)
    return logits, classes, *check_settings(alpha, gamma)


def _prepare_backward(gradient: Tensor, *inputs: Any) -> tuple[Any, ...]:
    logits, *others = _prepare(*inputs)
    check_beside("gradient", gradient, logits.shape[:1], logits, (compute_dtype(logits),))
    return gradient, logits, *others


_INPUTS = "Tensor logits, Tensor classes, float alpha, float gamma"
_focal_loss = Operator(
    __name__,
    f"focal_loss({_INPUTS}) -> Tensor",
    _prepare,
    fake=lambda logits, *_: logits.new_empty(logits.shape[:1], dtype=compute_dtype(logits)),
    gradient=Gradient(lambda *arguments: (_focal_loss_backward.call_prepared(*arguments),), arguments=1),
    batched=Batched(("logits", "classes")),
)
_focal_loss_backward: Operator = Operator(
    __name__,
    f"focal_loss_backward(Tensor gradient, {_INPUTS}) -> Tensor",
    _prepare_backward,
    fake=lambda gradient, logits, *_: logits.new_empty(logits.shape),
    gradient=no_second_derivative(arguments=2),
    batched=Batched(("gradient", "logits", "classes")),
)


def focal_loss(logits: Tensor, classes: Tensor, *, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    """RetinaNet's classification loss (Lin et al. 2017, arXiv:1708.02002), from class indices, with no one-hot target.

    Each logit of an anchor that is not ignored adds `weight * (1 - p_t) ** gamma * -log(p_t)`, where `p_t` is the
    sigmoid's probability of the right answer. Values and gradients are finite for all finite logits.

    Args:
        logits: `[B,A,C]`, read in place in any layout and in half precision.
        classes: int64 `[B,A]`: the anchor's class, -1 for background, or -2 to ignore it.
        alpha: The weight of an anchor's own class; all others have `1 - alpha`. -1 weights nothing.
        gamma: At least 0, which gives plain binary cross-entropy.

    Returns:
        `[B]`, each image's sum.

    Raises:
        ValueError: For a class outside `-2..C - 1`, in eager mode on the CPU. Elsewhere the loss turns NaN.

    >>> focal_loss(torch.zeros(1, 3, 2), torch.tensor([[1, -1, -2]]), alpha=0.5, gamma=0)
    tensor([1.3863])
    """
    sums: Tensor = _focal_loss.call(logits, classes, alpha, gamma)
    check_label_range(classes, logits.shape[2], "classes", IGNORED, "-1 for background, or -2 to ignore")
    return sums


def _check_dense(inputs: Tensor, targets: Tensor, alpha: float, gamma: float) -> tuple[Any, ...]:
    check_beside("targets", targets, shape_of("inputs", inputs), inputs)
    return inputs, targets, *check_settings(alpha, gamma)


_sigmoid_focal_loss = elementwise_operator(
    __name__, "sigmoid_focal_loss", ("inputs", "targets"), "float alpha, float gamma", width=1, check=_check_dense
)


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2.0, reduction: str = "none"
) -> Tensor:
    """The focal loss (Lin et al. 2017, arXiv:1708.02002) against dense targets, as in torchvision.

    With `p` the sigmoid of a logit and `t` its target, the loss is their binary cross-entropy times
    `(p * (1 - t) + (1 - p) * t) ** gamma` and `alpha * t + (1 - alpha) * (1 - t)`. Values and gradients are finite for
    all finite logits. If the targets come from class indices, `focal_loss` is faster and needs less memory.

    Args:
        inputs: Logits of any shape, read in place in any layout and in half precision.
        targets: Floats in 0..1, of the same shape. They too take a gradient.
        alpha: The weight of a target of 1. -1 weights nothing.
        gamma: At least 0, which gives plain binary cross-entropy.
        reduction: `none`, `mean` or `sum`. The mean of no logits is 0.

    Returns:
        The shape of `inputs`, or one number. It is float32 for half precision.

    >>> sigmoid_focal_loss(torch.tensor([0.0, 0, 1e4]), torch.tensor([1.0, 0, 1]))
    tensor([0.0433, 0.1300, 0.0000])
    """
    code = reduction_code(reduction)
    if is_scripting():
        loss: Tensor = torch.ops.fastdet.sigmoid_focal_loss(inputs, targets, code, alpha, gamma)
    else:
        loss = _sigmoid_focal_loss.call(inputs, targets, code, alpha, gamma)
    return loss
