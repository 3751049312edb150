"""torchvision's matchers, without the matrix of IoUs that they take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection._utils import Matcher, SSDMatcher
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import boxes as box_ops

from fastdet import ops
from fastdet.adapters.torchvision.overriding import require_own, require_unpatched

Targets = list[dict[str, Tensor]]

BACKGROUND, IGNORED = Matcher.BELOW_LOW_THRESHOLD, Matcher.BETWEEN_THRESHOLDS


def require_known_matcher(matcher: object) -> None:
    base = SSDMatcher if isinstance(matcher, SSDMatcher) else Matcher
    require_own(matcher, base, "__call__", "set_low_quality_matches_")
    require_unpatched(box_ops, "box_iou")


def require_shared_anchors(generator: object) -> None:
    """torchvision's generators give every image of a batch the same anchors."""
    require_own(
        generator, DefaultBoxGenerator if isinstance(generator, DefaultBoxGenerator) else AnchorGenerator, "forward"
    )


def match(matcher: Any, anchors: Tensor, truths: Sequence[Tensor]) -> Tensor:
    """`[B,A]`: what `matcher(box_iou(boxes, anchors))` gives for each image's boxes."""
    truths = [boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32)) for boxes in truths]
    boxes, labels = ops.pad_targets(truths, [boxes.new_zeros(len(boxes), dtype=torch.int64) for boxes in truths])
    # torchvision applies the lower threshold last, so that one decides if they were set the wrong way round.
    low, high = matcher.low_threshold, max(matcher.high_threshold, matcher.low_threshold)
    matches = ops.match_anchors(anchors, boxes, labels, high, low, matcher.allow_low_quality_matches)
    return _with_best_anchors(matches, anchors, boxes, labels) if isinstance(matcher, SSDMatcher) else matches


def _with_best_anchors(matches: Tensor, anchors: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
    """Gives each truth its best anchor. Of two that want the same, the later gets it; `match_priors` serves both."""
    # With the roles swapped and no threshold, matching finds each truth's best anchor.
    best = ops.match_anchors(boxes.flatten(0, 1), anchors[None], labels.new_zeros(1, len(anchors)), 0, 0, False)
    columns = torch.arange(labels.shape[1], device=labels.device).where(labels >= 0, BACKGROUND)
    owners = torch.full_like(matches, BACKGROUND).scatter_reduce_(1, best.view_as(labels), columns, "amax")
    return owners.where(owners >= 0, matches)


def matched_labels(targets: Targets, matches: Tensor, default: int) -> Tensor:
    """`[B,A]`: the label of each anchor's truth, and `default` for an anchor without one."""
    columns = []
    for own in targets:
        labels, count = own["labels"].flatten(), len(own["boxes"])
        if len(labels) < count:
            raise ValueError(f"a target has {count} boxes, but only {len(labels)} labels")
        columns.append(labels.long())
    table = pad(pad_sequence(columns, batch_first=True), (1, 0), value=default)
    return table.gather(1, (matches + 1).clamp_(min=0))


def positives(matches: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """The image, the anchor and the truth's box `[N,4]` of each match."""
    images, rows = (matches >= 0).nonzero().unbind(1)
    boxes = pad_sequence([own["boxes"] for own in targets], batch_first=True)
    return images, rows, boxes[images, matches[images, rows]]
