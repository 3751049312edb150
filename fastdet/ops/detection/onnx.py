"""Detection in standard ONNX operators.

NonMaxSuppression lists the survivors of all images and classes in one array of unknown length. Writing their scores
back into a dense table lets one TopK pad, sort and cut each image. ONNX too gives ties to the lower index.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.ops.core.onnx import suppress
from fastdet.ops.detection.reference import DetectionTensors, Options, ssd_candidates
from fastdet.ops.suppression.reference import gather_boxes

NO_SCORE = -torch.inf


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    iou_threshold: float,
    top_k: int | None,
    max_detections: int,
    class_agnostic: bool,
) -> DetectionTensors:
    _, rows, classes = scores.shape
    scores = scores.to(boxes.dtype)
    scores = scores.where(scores > score_threshold, NO_SCORE)
    if top_k is not None:
        ranked, order = scores.sort(dim=1, descending=True)
        scores = torch.full_like(scores, NO_SCORE).scatter(1, order[:, :top_k], ranked[:, :top_k])
    scores = scores.where(boxes.isfinite().all(2, keepdim=True), NO_SCORE)

    if class_agnostic:  # every row-class pair is a box of the one class
        repeated = boxes[:, :, None].expand(-1, -1, classes, -1).flatten(1, 2)
        image, _, pair = suppress(repeated, scores.flatten(1)[:, None], iou_threshold, max_detections)
    else:
        image, label, row = suppress(boxes, scores.transpose(1, 2), iou_threshold, max_detections)
        pair = row * classes + label
    kept, flat = image * (rows * classes) + pair, scores.flatten()
    table = torch.full_like(flat, NO_SCORE).scatter(0, kept, flat.gather(0, kept)).view_as(scores).flatten(1)

    best_scores, best = pad(table, (0, max_detections), value=NO_SCORE).topk(max_detections)
    found = best_scores > NO_SCORE
    best = best.where(found, 0)
    best_rows = best // classes
    return (
        gather_boxes(pad(boxes, (0, 0, 0, 1)), best_rows).where(found[:, :, None], 0),  # an image may have no row 0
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
