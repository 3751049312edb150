"""RetinaNet, in both versions."""

import math
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import retinanet
from torchvision.models.detection._utils import BoxCoder

from fastdet import ops
from fastdet.adapters.torchvision.detections import (
    Detections,
    ImageSizes,
    best_pairs,
    detect_by_level,
    require_known_nms,
)
from fastdet.adapters.torchvision.matching import (
    BACKGROUND,
    IGNORED,
    Targets,
    match,
    matched_labels,
    require_known_matcher,
    require_shared_anchors,
)
from fastdet.adapters.torchvision.overriding import Accelerated, require_own, require_unpatched


class RetinaNet(Accelerated, retinanet.RetinaNet):
    work = ("matching", "loss", "post-processing")

    @staticmethod
    def require_known_parts(module: Any) -> None:
        require_known_matcher(module.proposal_matcher)
        require_shared_anchors(module.anchor_generator)
        require_own(module.box_coder, BoxCoder, "decode_single")
        require_own(module.head, retinanet.RetinaNetHead, "compute_loss")
        require_own(module.head.classification_head, retinanet.RetinaNetClassificationHead, "compute_loss")
        require_own(module.head.regression_head, retinanet.RetinaNetRegressionHead, "compute_loss")
        require_unpatched(retinanet, "sigmoid_focal_loss")
        require_known_nms()

    def compute_loss(
        self: Any, targets: Targets, head_outputs: dict[str, Tensor], anchors: list[Tensor]
    ) -> dict[str, Tensor]:
        logits = head_outputs["cls_logits"]
        matches = match(self.proposal_matcher, anchors[0], [own["boxes"] for own in targets])
        # torchvision indexes with the labels, so a negative one counts from the last class.
        columns = torch.arange(logits.shape[2], device=logits.device)
        indexed = [{"boxes": own["boxes"], "labels": columns[own["labels"]]} for own in targets]
        classes = matched_labels(indexed, matches, BACKGROUND).masked_fill_(matches == IGNORED, IGNORED)
        return {
            "classification": (ops.focal_loss(logits, classes) / (matches >= 0).sum(1).clamp(min=1)).mean(),
            # This reads only the matched anchors, and knows each type of loss.
            "bbox_regression": self.head.regression_head.compute_loss(targets, head_outputs, anchors, matches),
        }

    def postprocess_detections(
        self: Any, head_outputs: dict[str, list[Tensor]], anchors: list[list[Tensor]], image_shapes: ImageSizes
    ) -> Detections:
        # Logits rank as their sigmoids do. The margin covers any dtype's rounding; the scores meet the threshold later.
        least = min(self.score_thresh, 1) * 0.98
        floor = math.log(least / (1 - least)) if least > 0 else -math.inf
        candidates = []
        for logits in head_outputs["cls_logits"]:
            rows, labels = best_pairs(logits, floor, self.topk_candidates)
            images = torch.arange(len(rows), device=rows.device)[:, None]
            candidates.append((rows, labels, logits[images, rows, labels].sigmoid()))
        offsets = head_outputs["bbox_regression"]
        return detect_by_level(self, candidates, self.box_coder.decode_single, offsets, anchors, image_shapes)
