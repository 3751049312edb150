"""Detection in standard ONNX operators.

NonMaxSuppression lists the survivors of all images and classes in one array of unknown length. Writing their scores
back into a dense table lets one TopK pad, sort and cut each image. ONNX too gives ties to the lower index.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.ops.core.geometry import corners
from fastdet.ops.core.onnx import suppress
from fastdet.ops.detection.reference import DetectionTensors, Options, only_best_class, ssd_candidates
from fastdet.ops.suppression.reference import gather_boxes

NO_SCORE = -torch.inf


def _only_highest(scores: Tensor, count: int) -> Tensor:
    """Along axis 1."""
    ranked, order = scores.sort(dim=1, descending=True)
    return torch.full_like(scores, NO_SCORE).scatter(1, order[:, :count], ranked[:, :count])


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
    if over_smaller:
        raise NotImplementedError("ONNX's NonMaxSuppression measures only the IoU, so overlap='ios' does not export")
    _, rows, classes = scores.shape
    scores = scores.to(boxes.dtype)
    scores = scores.where(scores > score_threshold, NO_SCORE)
    if best_class_only:
        scores = only_best_class(scores)
    if max_candidates is not None:
        scores = _only_highest(scores.flatten(1), max_candidates).view_as(scores)
    if top_k is not None:
        scores = _only_highest(scores, top_k)
    if centred:
        boxes = corners(boxes[..., :2], boxes[..., 2:])
    per_class = boxes.dim() == 4
    by_class = boxes if per_class else boxes[:, :, None]
    scores = scores.where(by_class.isfinite().all(3), NO_SCORE)

    if class_agnostic:  # every row-class pair is a box of the one class
        by_pair = by_class.expand(-1, -1, classes, -1).flatten(1, 2)
        image, _, pair = suppress(by_pair, scores.flatten(1)[:, None], iou_threshold, max_detections)
    elif per_class:  # every class is an image
        own_boxes, own_scores = (values.transpose(1, 2).flatten(0, 1) for values in (boxes, scores))
        group, _, row = suppress(own_boxes, own_scores[:, None], iou_threshold, max_detections)
        image = group // classes
        pair = row * classes + (group - image * classes)
    else:
        image, label, row = suppress(boxes, scores.transpose(1, 2), iou_threshold, max_detections)
        pair = row * classes + label
    kept, flat = image * (rows * classes) + pair, scores.flatten()
    table = torch.full_like(flat, NO_SCORE).scatter(0, kept, flat.gather(0, kept)).view_as(scores).flatten(1)

    best_scores, best = pad(table, (0, max_detections), value=NO_SCORE).topk(max_detections)
    found = best_scores > NO_SCORE
    best = best.where(found, 0)
    best_rows = best // classes
    padded = pad(by_class.flatten(1, 2), (0, 0, 0, 1))  # an image may have no row 0
    return (
        gather_boxes(padded, best if per_class else best_rows).where(found[:, :, None], 0),
        best_scores.where(found, 0),
        (best - best_rows * classes).where(found, -1),
        best_rows.where(found, -1),
        found.long().sum(1),
    )


def ssd_detect(
    offsets: Tensor, logits: Tensor, priors: Tensor, centre_variance: float, size_variance: float, *options: *Options
) -> DetectionTensors:
    boxes, scores = ssd_candidates(offsets, logits, priors, centre_variance, size_variance)
    return multiclass_nms(boxes, scores, *options)
