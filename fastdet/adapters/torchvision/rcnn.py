"""The two stages of Faster, Mask and Keypoint R-CNN. Sampling stays torchvision's, and draws the same numbers."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import roi_heads, rpn
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_iou, clip_boxes_to_image, remove_small_boxes

from fastdet import ops
from fastdet.adapters.checks import UnsupportedModelError
from fastdet.adapters.torchvision.detections import ImageSizes, require_known_nms, survivors
from fastdet.adapters.torchvision.matching import (
    IGNORED,
    Targets,
    match,
    matched_labels,
    require_known_matcher,
    require_shared_anchors,
)
from fastdet.adapters.torchvision.overriding import Accelerated, require_own

LEAST_DETECTION_SIDE = 1e-2
# With more boxes, torchvision's NMS ends in an unstable sort. The order of tied proposals decides which are sampled.
MOST_STABLY_SORTED = 1000


class RegionProposalNetwork(Accelerated, rpn.RegionProposalNetwork):
    work = ("anchor matching", "proposal filtering")

    @staticmethod
    def require_known_parts(module: Any) -> None:
        require_known_matcher(module.proposal_matcher)
        require_shared_anchors(module.anchor_generator)
        require_known_nms()
        if module.box_similarity not in (box_iou, ops.box_iou):
            raise UnsupportedModelError(f"fastdet matches by IoU, but rpn.box_similarity is {module.box_similarity}")

    def assign_targets_to_anchors(
        self: Any, anchors: list[Tensor], targets: Targets
    ) -> tuple[list[Tensor], list[Tensor]]:
        truths = [own["boxes"] for own in targets]
        matches = match(self.proposal_matcher, anchors[0], truths)
        labels = (matches >= 0).float().masked_fill_(matches == IGNORED, -1)
        boxes = [
            own.index_select(0, columns) if len(own) else labels.new_zeros(len(columns), 4)
            for own, columns in zip(truths, matches.clamp_(min=0), strict=True)
        ]
        return list(labels), boxes

    def filter_proposals(
        self: Any, proposals: Tensor, objectness: Tensor, image_shapes: ImageSizes, num_anchors_per_level: list[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        objectness = objectness.detach().reshape(len(proposals), -1)
        best = self._get_top_n_idx(objectness, num_anchors_per_level)
        level_ends = best.new_tensor(num_anchors_per_level).cumsum(0)
        all_scores, all_levels = objectness.gather(1, best).sigmoid(), torch.bucketize(best, level_ends, right=True)

        kept_boxes, kept_scores = [], []
        for own, rows, scores, levels, size in zip(proposals, best, all_scores, all_levels, image_shapes, strict=True):
            boxes = clip_boxes_to_image(own.index_select(0, rows), size)
            chosen = remove_small_boxes(boxes, self.min_size)
            chosen = chosen[scores[chosen] >= self.score_thresh]
            boxes, scores = boxes.index_select(0, chosen), scores[chosen]
            kept = ops.batched_nms(boxes, scores, levels[chosen], self.nms_thresh)
            if boxes.is_cpu and boxes.shape[0] > MOST_STABLY_SORTED:
                kept = kept.sort().values
                kept = kept[scores[kept].sort(descending=True).indices]
            kept = kept[: self.post_nms_top_n()]
            kept_boxes.append(boxes[kept])
            kept_scores.append(scores[kept])
        return kept_boxes, kept_scores


class RoIHeads(Accelerated, roi_heads.RoIHeads):
    work = ("proposal matching", "box post-processing")

    @staticmethod
    def require_known_parts(module: Any) -> None:
        require_known_matcher(module.proposal_matcher)
        require_own(module.box_coder, BoxCoder, "decode", "decode_single")
        require_known_nms()

    def assign_targets_to_proposals(
        self: Any, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        columns, classes = [], []
        for own, boxes, labels in zip(proposals, gt_boxes, gt_labels, strict=True):
            matches = match(self.proposal_matcher, own, [boxes])
            target = {"boxes": boxes, "labels": labels}
            classes.append(matched_labels([target], matches, 0).masked_fill_(matches == IGNORED, -1)[0])
            columns.append(matches[0].clamp(min=0))
        return columns, classes

    def postprocess_detections(
        self: Any, class_logits: Tensor, box_regression: Tensor, proposals: list[Tensor], image_shapes: ImageSizes
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        counts = [own.shape[0] for own in proposals]
        all_scores = torch.split(class_logits.softmax(1), counts)
        all_offsets = torch.split(box_regression.reshape(*class_logits.shape, 4), counts)

        kept_boxes, kept_scores, kept_labels = [], [], []
        for own, offsets, scores, size in zip(proposals, all_offsets, all_scores, image_shapes, strict=True):
            # Of a box for each proposal and class, only those that score high enough are decoded.
            rows, columns = (scores[:, 1:] > self.score_thresh).nonzero().unbind(1)
            boxes = clip_boxes_to_image(self.box_coder.decode_single(offsets[rows, columns + 1], own[rows]), size)
            chosen = remove_small_boxes(boxes, LEAST_DETECTION_SIDE)
            labels = columns[chosen] + 1
            boxes, scores = boxes[chosen], scores[rows[chosen], labels]
            kept = survivors(boxes, scores, labels, self.nms_thresh, self.detections_per_img)
            kept_boxes.append(boxes[kept])
            kept_scores.append(scores[kept])
            kept_labels.append(labels[kept])
        return kept_boxes, kept_scores, kept_labels
