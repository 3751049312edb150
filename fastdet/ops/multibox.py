"""SSD's loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.ops._checks import check_label_range, check_truths, constant, number, shape_of, ssd_inputs, variance_pair
from fastdet.ops._dispatch import NO_DERIVATIVE, Gradient, define, make_exportable


class MultiBoxTerms(NamedTuple):
    localization: Tensor
    confidence: Tensor


make_exportable(MultiBoxTerms)


def _fake(offsets: Tensor, logits: Tensor, priors: Tensor, *_: Any) -> tuple[Tensor, ...]:
    roles = logits.new_empty(logits.shape[:2], dtype=torch.int32)
    return priors.new_empty(()), priors.new_empty(()), roles, priors.new_empty(())


def _fake_backward(_localization: Tensor, _confidence: Tensor, offsets: Tensor, logits: Tensor, *_: Any) -> Any:
    return offsets.new_empty(offsets.shape), logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output[2:])
    ctx.variances = inputs[-2:]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)  # or autograd would fill a tensor of zeros for the roles


def _backward(ctx: Any, localization: Tensor | None, confidence: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    gradients = [torch.zeros_like(saved[-1]) if term is None else term for term in (localization, confidence)]
    return *_multibox_loss_backward(*gradients, *saved, *ctx.variances), *[None] * 7


_INPUTS = "Tensor offsets, Tensor logits, Tensor priors, Tensor boxes, Tensor labels"
_VARIANCES = "float centre_variance, float size_variance"
_multibox_loss = define(
    f"multibox_loss({_INPUTS}, float iou_threshold, float ratio, {_VARIANCES})"
    " -> (Tensor localization, Tensor confidence, Tensor roles, Tensor normalizer)",
    _fake,
    Gradient(_save, _backward),
)
_multibox_loss_backward = define(
    f"multibox_loss_backward(Tensor localization_gradient, Tensor confidence_gradient, {_INPUTS},"
    f" Tensor roles, Tensor normalizer, {_VARIANCES}) -> (Tensor, Tensor)",
    _fake_backward,
    NO_DERIVATIVE,
)


def multibox_loss(
    offsets: Tensor,
    logits: Tensor,
    priors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    *,
    iou_threshold: float = 0.5,
    ratio: float = 3,
    variances: tuple[float, float] = (0.1, 0.2),
) -> MultiBoxTerms:
    """SSD's two losses for `offsets [B,P,4]` and `logits [B,P,num_classes+1]`, whose column 0 is the background.

    Priors are matched as in `match_priors`, and negatives mined as in `mine_hard_negatives`. `localization` is smooth
    L1 over the positives and `confidence` is cross-entropy over positives and mined negatives, each summed and divided
    by `max(positives in the batch, 1)`. Gradients reach `offsets` and `logits` only.

    >>> priors, boxes = torch.tensor([[5.0, 5, 10, 10]]), torch.tensor([[[0.0, 0, 10, 10]]])
    >>> multibox_loss(torch.ones(1, 1, 4), torch.zeros(1, 1, 2), priors, boxes, torch.tensor([[0]]))
    MultiBoxTerms(localization=tensor(2.), confidence=tensor(0.6931))
    """
    shape_of("boxes", boxes)
    offsets, logits, priors = ssd_inputs(offsets, logits, priors, boxes)
    batch, _, columns = logits.shape
    check_truths(boxes, labels, logits, batch)
    check_label_range(labels, columns - 1)
    settings = number("iou_threshold", iou_threshold, 0, 1), number("ratio", ratio, 0), *variance_pair(variances)
    terms = _multibox_loss(offsets, logits, priors, constant(boxes, priors.dtype), labels.contiguous(), *settings)
    return MultiBoxTerms(terms[0], terms[1])
