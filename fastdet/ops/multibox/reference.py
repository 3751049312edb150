"""SSD's loss and its gradient."""

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from fastdet.ops.coding.reference import encode_boxes
from fastdet.ops.core.geometry import is_bad_label
from fastdet.ops.matching.reference import match_priors
from fastdet.ops.mining.reference import mine_hard_negatives

# A prior's role in the loss is its truth's column, or one of these.
UNUSED = -1
MINED_NEGATIVE = -2


def positive_targets(
    roles: Tensor, priors: Tensor, boxes: Tensor, labels: Tensor, columns: int, variances: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each positive's image and prior, and the offsets and the logit column that it should predict."""
    images, rows = (roles >= 0).nonzero().unbind(1)
    truths = roles[images, rows].long()
    offsets = encode_boxes(boxes[images, truths], priors[rows], *variances)
    return images, rows, offsets, labels[images, truths].clamp(max=columns - 2) + 1


def multibox_loss(
    offsets: Tensor,
    logits: Tensor,
    priors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    iou_threshold: float,
    ratio: float,
    *variances: *tuple[float, float],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The two losses, and what the gradient needs: int32 `roles [B,P]` and the divisor, NaN if a label is bad."""
    columns = logits.shape[2]
    matches = match_priors(priors, boxes, labels, iou_threshold)
    images, rows, wanted_offsets, wanted_columns = positive_targets(matches, priors, boxes, labels, columns, variances)
    log_probabilities = logits.log_softmax(2, dtype=priors.dtype)
    background_loss = -log_probabilities[:, :, 0]
    mined = mine_hard_negatives(background_loss, matches >= 0, ratio)

    localization = smooth_l1_loss(offsets[images, rows].to(priors.dtype), wanted_offsets, reduction="sum")
    confidence = background_loss.where(mined, 0).sum() - log_probabilities[images, rows, wanted_columns].sum()
    normalizer = priors.new_full((), max(len(images), 1)).where(~is_bad_label(labels, columns - 1).any(), torch.nan)
    roles = matches.masked_fill(mined, MINED_NEGATIVE).int()
    return localization / normalizer, confidence / normalizer, roles, normalizer


def multibox_loss_backward(
    localization_gradient: Tensor,
    confidence_gradient: Tensor,
    offsets: Tensor,
    logits: Tensor,
    priors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    roles: Tensor,
    normalizer: Tensor,
    *variances: *tuple[float, float],
) -> tuple[Tensor, Tensor]:
    columns = logits.shape[2]
    images, rows, wanted_offsets, wanted_columns = positive_targets(roles, priors, boxes, labels, columns, variances)
    slopes = (offsets[images, rows] - wanted_offsets).clamp(-1, 1)
    offsets_gradient = torch.zeros_like(offsets)
    offsets_gradient[images, rows] = (slopes * (localization_gradient / normalizer)).to(offsets.dtype)

    used = roles != UNUSED
    targets = torch.zeros_like(roles, dtype=torch.int64).index_put((images, rows), wanted_columns)[used]
    errors = logits[used].softmax(1, dtype=priors.dtype)
    errors[torch.arange(len(targets), device=targets.device), targets] -= 1
    logits_gradient = torch.zeros_like(logits)
    logits_gradient[used] = (errors * (confidence_gradient / normalizer)).to(logits.dtype)
    return offsets_gradient, logits_gradient
