"""SSD and SSDLite.

`multibox_loss` mends two faults of torchvision's loss, and `ssd_detect` does not clip boxes before NMS. Here the
results must be torchvision's, so they are built from the smaller operators.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss
from torchvision.models.detection import ssd
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import clip_boxes_to_image

from fastdet import ops
from fastdet.adapters.torchvision.detections import Detections, ImageSizes, require_known_nms
from fastdet.adapters.torchvision.matching import (
    Targets,
    match,
    matched_labels,
    positives,
    require_known_matcher,
    require_shared_anchors,
)
from fastdet.adapters.torchvision.overriding import Accelerated, require_own


class SSD(Accelerated, ssd.SSD):
    work = ("matching", "loss", "post-processing")

    @staticmethod
    def require_known_parts(module: Any) -> None:
        require_known_matcher(module.proposal_matcher)
        require_shared_anchors(module.anchor_generator)
        require_own(module.box_coder, BoxCoder, "encode_single", "decode_single")
        require_known_nms()

    def forward(self: Any, images: list[Tensor], targets: Targets | None = None) -> Any:
        """torchvision matches inside this method. Its own runs for detection, and to report bad targets."""
        if not self.training or targets is None or not all(_is_box_list(own["boxes"]) for own in targets):
            return ssd.SSD.forward(self, images, targets)
        batch, resized = self.transform(images, targets)
        truths = [own["boxes"] for own in resized]
        _require_positive_sides(truths)
        features = self.backbone(batch.tensors)
        features = [features] if isinstance(features, Tensor) else list(features.values())
        outputs, anchors = self.head(features), self.anchor_generator(batch, features)
        matches = match(self.proposal_matcher, anchors[0], truths)
        return self.eager_outputs(self.compute_loss(resized, outputs, anchors, list(matches)), [])

    def compute_loss(
        self: Any, targets: Targets, head_outputs: dict[str, Tensor], anchors: list[Tensor], matched_idxs: list[Tensor]
    ) -> dict[str, Tensor]:
        matches = torch.stack(matched_idxs)
        images, rows, boxes = positives(matches, targets)
        offsets = head_outputs["bbox_regression"][images, rows]
        localization = smooth_l1_loss(offsets, self.box_coder.encode_single(boxes, anchors[0][rows]), reduction="sum")

        logits = head_outputs["cls_logits"].flatten(0, 1)
        classes = matched_labels(targets, matches, 0)
        losses = cross_entropy(logits.detach(), classes.flatten(), reduction="none").view_as(classes)
        negatives = _hardest(losses, classes > 0, self.neg_to_pos_ratio)
        # Few rows take part, so the backward pass of the softmax need not visit them all.
        used = torch.stack([classes > 0, negatives]).flatten(1).nonzero()[:, 1]
        confidence = cross_entropy(logits.index_select(0, used), classes.flatten()[used], reduction="sum")
        return {"bbox_regression": localization / max(1, len(rows)), "classification": confidence / max(1, len(rows))}

    def postprocess_detections(
        self: Any, head_outputs: dict[str, Tensor], image_anchors: list[Tensor], image_shapes: ImageSizes
    ) -> Detections:
        offsets, scores = head_outputs["bbox_regression"], head_outputs["cls_logits"].softmax(2)
        decoded = self.box_coder.decode_single(offsets.flatten(0, 1), torch.cat(image_anchors)).view_as(offsets)
        boxes = torch.stack([clip_boxes_to_image(*image) for image in zip(decoded, image_shapes, strict=True)])
        found = ops.multiclass_nms(
            boxes.detach(),
            scores.detach()[:, :, 1:],
            score_threshold=self.score_thresh,
            iou_threshold=self.nms_thresh,
            top_k=self.topk_candidates,
            max_detections=min(self.detections_per_img, scores.shape[1] * scores.shape[2]),
        )
        # Reading the results from the inputs keeps their dtype and their gradients.
        detections = []
        for image, count in enumerate(found.counts.tolist()):
            rows, labels = found.indices[image, :count], found.labels[image, :count] + 1
            detections.append({"boxes": boxes[image, rows], "scores": scores[image, rows, labels], "labels": labels})
        return detections


def _is_box_list(boxes: object) -> bool:
    return isinstance(boxes, Tensor) and boxes.shape[1:] == (4,)


def _require_positive_sides(truths: list[Tensor]) -> None:
    for image, boxes in enumerate(truths):
        empty = (boxes[:, 2:] <= boxes[:, :2]).any(1)
        if empty.any():
            box = boxes[empty][0].tolist()
            raise AssertionError(f"All bounding boxes should have positive height and width. Target {image} has {box}")


def _hardest(losses: Tensor, positive: Tensor, ratio: float) -> Tensor:
    """torchvision's mining. It rounds the quota up, has none without positives, and takes positives last of all."""
    # Which of the tied positives it takes, and so counts twice in a crowd, is up to this very sort.
    order = losses.masked_fill(positive, -torch.inf).sort(1, descending=True).indices
    within_quota = torch.arange(losses.shape[1], device=losses.device) < ratio * positive.sum(1, keepdim=True)
    return torch.empty_like(positive).scatter_(1, order, within_quota)
