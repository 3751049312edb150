"""FCOS, which keeps its own matching."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import fcos
from torchvision.models.detection._utils import BoxLinearCoder

from fastdet import ops
from fastdet.adapters.torchvision.detections import (
    Detections,
    ImageSizes,
    best_pairs,
    detect_by_level,
    require_known_nms,
)
from fastdet.adapters.torchvision.matching import BACKGROUND, Targets, matched_labels, positives
from fastdet.adapters.torchvision.overriding import Accelerated, require_own, require_unpatched


class FCOSHead(Accelerated, fcos.FCOSHead):
    work = ("loss",)

    @staticmethod
    def require_known_parts(module: Any) -> None:
        require_own(module.box_coder, BoxLinearCoder, "encode", "decode")
        require_unpatched(fcos, "sigmoid_focal_loss")

    def compute_loss(
        self: Any, targets: Targets, head_outputs: dict[str, Tensor], anchors: list[Tensor], matched_idxs: list[Tensor]
    ) -> dict[str, Tensor]:
        matches = torch.stack(matched_idxs)
        classes = matched_labels(targets, matches, BACKGROUND).clamp_(min=BACKGROUND)
        images, rows, boxes = positives(matches.where(classes >= 0, BACKGROUND), targets)

        # The box and centreness terms are torchvision's, on one image of nothing but the positives, with one class.
        outputs = {name: head_outputs[name][images, rows][None] for name in ("bbox_regression", "bbox_ctrness")}
        losses: dict[str, Tensor] = fcos.FCOSHead.compute_loss(
            self,
            [{"boxes": boxes, "labels": torch.zeros_like(rows)}],
            outputs | {"cls_logits": boxes.new_zeros(1, len(rows), 1)},
            [torch.stack(anchors)[images, rows]],
            [torch.arange(len(rows), device=rows.device)],
        )
        losses["classification"] = ops.focal_loss(head_outputs["cls_logits"], classes).sum() / max(1, len(rows))
        return losses


class FCOS(Accelerated, fcos.FCOS):
    work = ("post-processing",)

    @staticmethod
    def require_known_parts(module: Any) -> None:
        require_own(module.box_coder, BoxLinearCoder, "decode")
        require_known_nms()

    def postprocess_detections(
        self: Any, head_outputs: dict[str, list[Tensor]], anchors: list[list[Tensor]], image_shapes: ImageSizes
    ) -> Detections:
        # Squares rank as the scores do. The margin covers any dtype's rounding; the scores meet the threshold later.
        floor = 0.95 * self.score_thresh**2 if self.score_thresh >= 0 else -1.0
        candidates = []
        for logits, centreness in zip(head_outputs["cls_logits"], head_outputs["bbox_ctrness"], strict=True):
            squares = logits.sigmoid() * centreness.sigmoid()
            rows, labels = best_pairs(squares, floor, self.topk_candidates)
            images = torch.arange(len(rows), device=rows.device)[:, None]
            candidates.append((rows, labels, squares[images, rows, labels].sqrt()))
        offsets = head_outputs["bbox_regression"]
        return detect_by_level(self, candidates, self.box_coder.decode, offsets, anchors, image_shapes)
