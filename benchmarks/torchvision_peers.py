"""torchvision's own code for each operator, on any device.

Each function takes the arguments of fastdet's operator, converts them, and returns an `Entrant`.
"""

from types import SimpleNamespace

import torch
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder, SSDMatcher
from torchvision.models.detection.ssd import SSD

from benchmarks.entrant import Entrant, with_backward

CODER = BoxCoder(weights=(10.0, 10.0, 5.0, 5.0))
# torchvision's SSD clips boxes to the image before NMS, and fastdet does not. Within this margin no box is clipped.
MARGIN = 4.0


def _corners(priors):
    return ops.box_convert(priors, "cxcywh", "xyxy")


def nms(boxes, scores, iou_threshold):
    return Entrant(lambda: ops.nms(boxes, scores, iou_threshold))


def batched_nms(boxes, scores, idxs, iou_threshold):
    return Entrant(lambda: ops.batched_nms(boxes, scores, idxs, iou_threshold))


def box_iou(boxes1, boxes2):
    return Entrant(lambda: ops.box_iou(boxes1, boxes2))


def encode_boxes(boxes, priors):
    flat, anchors = boxes.flatten(0, 1), _corners(priors).repeat(len(boxes), 1)
    return Entrant(lambda: CODER.encode_single(flat, anchors), lambda result: result.view_as(boxes))


def decode_boxes(offsets, priors):
    flat, anchors = offsets.flatten(0, 1), _corners(priors).repeat(len(offsets), 1)
    return Entrant(lambda: CODER.decode_single(flat, anchors), lambda result: result.view_as(offsets))


def _targets(boxes, labels):
    return [{"boxes": b[ids >= 0], "labels": ids[ids >= 0] + 1} for b, ids in zip(boxes, labels, strict=True)]


def _match(targets, anchors):
    matcher = SSDMatcher(0.5)
    return [matcher(ops.box_iou(target["boxes"], anchors)) for target in targets]


def match_priors(priors, boxes, labels):
    targets, anchors = _targets(boxes, labels), _corners(priors)
    return Entrant(lambda: _match(targets, anchors), torch.stack)


def mine_hard_negatives(loss, positive):
    """The ranking by two sorts that `SSD.compute_loss` does inline."""

    def call():
        order = loss.masked_fill(positive, -torch.inf).argsort(dim=1, descending=True)
        return order.argsort(dim=1) < 3 * positive.sum(1, keepdim=True)

    return Entrant(call, lambda mined: mined & ~positive)


def mine_with_topk(loss, positive):
    """The best form in plain PyTorch."""

    def call():
        quotas = 3 * positive.sum(1, keepdim=True)
        most = min(int(quotas.max()), loss.shape[1])
        hardest = loss.masked_fill(positive, -torch.inf).topk(most).indices
        return torch.zeros_like(positive).scatter_(1, hardest, torch.arange(most, device=loss.device) < quotas)

    return Entrant(call, lambda mined: mined & ~positive)


def multibox_loss(offsets, logits, priors, boxes, labels):
    """Matching, the loss and its gradients."""
    model = SimpleNamespace(box_coder=CODER, neg_to_pos_ratio=3.0)
    targets, anchors = _targets(boxes, labels), _corners(priors)

    def loss(offsets, logits):
        outputs = {"bbox_regression": offsets, "cls_logits": logits}
        terms = SSD.compute_loss(model, targets, outputs, [anchors] * len(targets), _match(targets, anchors))
        return terms["bbox_regression"], terms["classification"]

    return with_backward(loss, offsets, logits)


def ssd_detect(offsets, logits, priors, top_k=200):
    model = SimpleNamespace(
        box_coder=CODER, score_thresh=0.01, nms_thresh=0.45, topk_candidates=top_k, detections_per_img=200
    )
    outputs = {"bbox_regression": offsets, "cls_logits": logits}
    anchors, shapes = [_corners(priors) + MARGIN] * len(logits), [(1 + 2 * MARGIN, 1 + 2 * MARGIN)] * len(logits)
    return Entrant(
        lambda: SSD.postprocess_detections(model, outputs, anchors, shapes),
        lambda images: [found | {"boxes": found["boxes"] - MARGIN, "labels": found["labels"] - 1} for found in images],
    )


def multiclass_nms(boxes, scores, top_k=200):
    """One `batched_nms` an image, as YOLO code bases do. It leaves out `top_k`, which would only slow it down."""

    def detect(boxes, scores):
        rows, labels = (scores > 0.01).nonzero().unbind(1)
        boxes, scores = boxes[rows], scores[rows, labels]
        kept = ops.batched_nms(boxes, scores, labels, 0.45)[:200]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}

    return Entrant(lambda: [detect(*image) for image in zip(boxes, scores, strict=True)])
