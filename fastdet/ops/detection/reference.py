"""From class scores and boxes to each image's best detections."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.ops.coding.reference import decode_boxes
from fastdet.ops.core.geometry import corners, paired_ios, paired_iou
from fastdet.ops.suppression.reference import first_true, gather_boxes, suppress

# score_threshold, iou_threshold, top_k, max_detections and class_agnostic
Options = tuple[float, float, int | None, int, bool]
DetectionTensors = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def ranked_candidates(scores: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """The positions in `scores [B,N]` above the threshold, best first and padded, and which are not padding."""
    passing = scores > threshold
    counts = passing.sum(1)
    width = int(counts.max()) if len(counts) else 0
    alive = torch.arange(width, device=scores.device) < counts[:, None]
    positions = torch.zeros_like(alive, dtype=torch.int64).masked_scatter(alive, passing.nonzero()[:, 1])
    order = scores.gather(1, positions).where(alive, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return positions.gather(1, order), alive


def rank_within_class(labels: Tensor) -> Tensor:
    grouped, order = labels.sort(dim=1, stable=True)
    ranks = torch.arange(labels.shape[1], device=labels.device) - torch.searchsorted(grouped, grouped)
    return torch.empty_like(ranks).scatter(1, order, ranks)


def only_best_class(scores: Tensor) -> Tensor:
    """Minus infinity, which is above no threshold, but for each row's first highest score."""
    if scores.shape[2] == 0:
        return scores
    best = scores.masked_fill(scores.isnan(), -torch.inf).argmax(2, keepdim=True)
    return scores.where(best == torch.arange(scores.shape[2], device=scores.device), -torch.inf)


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    iou_threshold: float,
    top_k: int | None,
    max_detections: int,
    class_agnostic: bool,
    max_candidates: int | None = None,
    best_class_only: bool = False,
    centred: bool = False,
    over_smaller: bool = False,
) -> DetectionTensors:
    classes = max(scores.shape[2], 1)
    scores = (only_best_class(scores) if best_class_only else scores).to(boxes.dtype).flatten(1)
    positions, alive = (ranked[:, :max_candidates] for ranked in ranked_candidates(scores, score_threshold))
    rows, labels = positions // classes, positions % classes
    boxes = gather_boxes(boxes.flatten(1, 2), positions) if boxes.dim() == 4 else gather_boxes(boxes, rows)
    if centred:
        boxes = corners(boxes[..., :2], boxes[..., 2:])
    if top_k is not None:
        alive = alive & (rank_within_class(labels) < top_k)
    groups = torch.zeros_like(labels) if class_agnostic else labels
    kept = suppress(
        boxes,
        groups,
        alive & boxes.isfinite().all(2),
        iou_threshold,
        max_detections,
        paired_ios if over_smaller else paired_iou,
    )

    best = first_true(kept, max_detections)
    found = kept.gather(1, best)
    spare = max_detections - best.shape[1]
    return (
        pad(gather_boxes(boxes, best).where(found[:, :, None], 0), (0, 0, 0, spare)),
        pad(scores.gather(1, positions.gather(1, best)).where(found, 0), (0, spare)),
        pad(labels.gather(1, best).where(found, -1), (0, spare), value=-1),
        pad(rows.gather(1, best).where(found, -1), (0, spare), value=-1),
        found.sum(1),
    )


def ssd_candidates(
    offsets: Tensor, logits: Tensor, priors: Tensor, centre_variance: float, size_variance: float
) -> tuple[Tensor, Tensor]:
    """Every predicted box `[B,P,4]`, and its class scores `[B,P,C]`."""
    boxes = decode_boxes(offsets.to(priors.dtype), priors, centre_variance, size_variance)
    return boxes, logits.softmax(2, dtype=priors.dtype)[:, :, 1:]


def ssd_detect(
    offsets: Tensor, logits: Tensor, priors: Tensor, centre_variance: float, size_variance: float, *options: *Options
) -> DetectionTensors:
    boxes, scores = ssd_candidates(offsets, logits, priors, centre_variance, size_variance)
    return multiclass_nms(boxes, scores, *options)
