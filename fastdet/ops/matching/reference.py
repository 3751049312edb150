"""Which truth each prior learns."""

import torch
from torch import Tensor

from fastdet.ops.core.geometry import corners, is_object
from fastdet.ops.iou.reference import box_iou


def match_priors(priors: Tensor, boxes: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    if labels.numel() == 0 or len(priors) == 0:
        return labels.new_full((len(labels), len(priors)), -1)
    iou = box_iou(boxes, corners(priors[:, :2], priors[:, 2:]))
    iou.masked_fill_(~is_object(boxes, labels)[:, :, None], -1)
    best_iou, best_truth = iou.max(1)
    matches = best_truth.where(best_iou >= iou_threshold, -1)

    # A truth and a prior that are each other's best choice are paired by the greedy rule too, so take all such at once.
    columns = torch.arange(labels.shape[1], device=labels.device)
    while True:
        wanted_iou, wanted = iou.max(2)
        best_suitor = iou.gather(2, wanted[:, None].expand(-1, len(columns), -1)).argmax(1)
        images, truths = ((wanted_iou > 0) & (best_suitor == columns)).nonzero().unbind(1)
        owned = wanted[images, truths]
        matches[images, owned] = truths
        if len(images) == (wanted_iou > 0).sum():
            return matches
        iou[images, truths] = -1
        iou[images, :, owned] = -1
