"""SSD's loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.ops.coding import check_variances, variance_pair
from fastdet.ops.core.autograd import Gradient, no_second_derivative
from fastdet.ops.core.checks import (
    cast,
    check_beside,
    check_truths,
    compute_dtype,
    number,
    shape_with,
    storage_dtype,
    wrong_shape,
)
from fastdet.ops.core.dispatch import Operator, make_exportable
from fastdet.ops.core.labels import check_label_range, may_be_nan

__all__ = ["MultiBoxTerms", "multibox_loss"]

_LOGIT_AXES = ("B", "P", "num_classes + 1")


class MultiBoxTerms(NamedTuple):
    """The scalars that `multibox_loss` returns. SSD's loss is their sum."""

    localization: Tensor
    confidence: Tensor


make_exportable(MultiBoxTerms)


def check_ssd_outputs(offsets: Tensor, logits: Tensor, priors: Tensor) -> torch.Size:
    """Returns the shape of the logits."""
    batch, rows, columns = shape = shape_with("logits", logits, _LOGIT_AXES)
    if columns == 0:
        raise wrong_shape("logits", shape, *_LOGIT_AXES)
    check_beside("offsets", offsets, (batch, rows, 4), logits)
    check_beside("priors", priors, (rows, 4), logits)
    return shape


def cast_ssd_outputs(offsets: Tensor, logits: Tensor, priors: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    storage = storage_dtype(dtype, logits, offsets)
    return cast(offsets, storage), cast(logits, storage), cast(priors, dtype)


def _prepare_tensors(
    offsets: Tensor, logits: Tensor, priors: Tensor, boxes: Tensor, labels: Tensor
) -> tuple[Tensor, ...]:
    check_truths(boxes, labels, logits, batch=check_ssd_outputs(offsets, logits, priors)[0])
    dtype = compute_dtype(offsets, logits, priors, boxes)
    return *cast_ssd_outputs(offsets, logits, priors, dtype), cast(boxes, dtype), labels


def _prepare(
    offsets: Tensor,
    logits: Tensor,
    priors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    iou_threshold: float,
    ratio: float,
    *variances: float,
) -> tuple[Any, ...]:
    tensors = _prepare_tensors(offsets, logits, priors, boxes, labels)
    check_variances(*variances)
    return *tensors, number("iou_threshold", iou_threshold, 0, 1), number("ratio", ratio, 0), *variances


def _prepare_backward(
    localization: Tensor,
    confidence: Tensor,
    offsets: Tensor,
    logits: Tensor,
    priors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    roles: Tensor,
    normalizer: Tensor,
    *variances: float,
) -> tuple[Any, ...]:
    offsets, logits, priors, boxes, labels = _prepare_tensors(offsets, logits, priors, boxes, labels)
    check_beside("roles", roles, logits.shape[:2], logits, (torch.int32,))
    for scalar in (localization, confidence, normalizer):
        check_beside("each term's gradient and the normalizer", scalar, (), logits, (priors.dtype,))
    return localization, confidence, offsets, logits, priors, boxes, labels, roles, normalizer, *variances


def _fake(offsets: Tensor, logits: Tensor, priors: Tensor, *_: Any) -> tuple[Tensor, ...]:
    roles = logits.new_empty(logits.shape[:2], dtype=torch.int32)
    return priors.new_empty(()), priors.new_empty(()), roles, priors.new_empty(())


def _fake_backward(localization: Tensor, confidence: Tensor, offsets: Tensor, logits: Tensor, *_: Any) -> Any:
    return offsets.new_empty(offsets.shape), logits.new_empty(logits.shape)


def _backward(
    localization: Tensor,
    confidence: Tensor,
    offsets: Tensor,
    logits: Tensor,
    priors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    iou_threshold: float,
    ratio: float,
    centre_variance: float,
    size_variance: float,
    roles: Tensor,
    normalizer: Tensor,
) -> tuple[Tensor, ...]:
    tensors = localization, confidence, offsets, logits, priors, boxes, labels, roles, normalizer
    return tuple(_multibox_loss_backward.call_prepared(*tensors, centre_variance, size_variance))


_INPUTS = "Tensor offsets, Tensor logits, Tensor priors, Tensor boxes, Tensor labels"
_VARIANCES = "float centre_variance, float size_variance"
_multibox_loss = Operator(
    __name__,
    f"multibox_loss({_INPUTS}, float iou_threshold, float ratio, {_VARIANCES})"
    " -> (Tensor localization, Tensor confidence, Tensor roles, Tensor normalizer)",
    _prepare,
    _fake,
    Gradient(_backward, arguments=2, saved_results=2),
)
_multibox_loss_backward = Operator(
    __name__,
    f"multibox_loss_backward(Tensor localization_gradient, Tensor confidence_gradient, {_INPUTS},"
    f" Tensor roles, Tensor normalizer, {_VARIANCES}) -> (Tensor, Tensor)",
    _prepare_backward,
    _fake_backward,
    no_second_derivative(arguments=4),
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
    """SSD's loss (Liu et al. 2016, arXiv:1512.02325), with its matching and mining.

    Gradients reach `offsets` and `logits` only.

    Args:
        offsets: `[B,P,4]`.
        logits: `[B,P,num_classes+1]`, whose column 0 is the background.
        priors: `[P,4]`, as `cx, cy, w, h`.
        boxes: The truths, `[B,G,4]`.
        labels: int64 `[B,G]`, with -1 for padding.
        iou_threshold: As in `match_priors`.
        ratio: As in `mine_hard_negatives`.
        variances: As in `encode_boxes`.

    Returns:
        `localization`, smooth L1 (beta 1) over the positives, and `confidence`, cross-entropy over positives and mined
        negatives. Each is summed and divided by `max(positives in the batch, 1)`.

    Raises:
        ValueError: For a label outside `-1..num_classes - 1`, in eager mode on the CPU. Elsewhere the loss turns NaN.

    >>> priors, boxes = torch.tensor([[5.0, 5, 10, 10]]), torch.tensor([[[0.0, 0, 10, 10]]])
    >>> multibox_loss(torch.ones(1, 1, 4), torch.zeros(1, 1, 2), priors, boxes, torch.tensor([[0]]))
    MultiBoxTerms(localization=tensor(2.), confidence=tensor(0.6931))
    """
    terms = _multibox_loss.call(offsets, logits, priors, boxes, labels, iou_threshold, ratio, *variance_pair(variances))
    # A bad label turns the normalizer NaN, which is quicker to read than the labels. No kernel runs on empty logits.
    if may_be_nan(terms[3]) or not logits.numel():
        check_label_range(labels, logits.shape[2] - 1)
    return MultiBoxTerms(terms[0], terms[1])
