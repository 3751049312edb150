"""NMS in standard ONNX operators, whose sort is stable."""

import torch
from torch import Tensor

from fastdet.ops.core.checks import MAX_SIZE
from fastdet.ops.core.onnx import suppress


def nms(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float) -> Tensor:
    usable = boxes.isfinite().all(1) & ~scores.isnan()
    order = scores.where(usable, 0).sort(descending=True).indices
    members = usable[order][None]
    if groups is not None:
        # Each group is a class with a row of scores. Shifting the groups apart instead would round their coordinates.
        members = members & (groups[order] == torch.unique(groups)[:, None])
    # Ranks stand in for the scores, which may be float64 or minus infinity.
    ranks = torch.arange(order.shape[0], device=order.device).float()
    _, _, kept = suppress(boxes[order][None], torch.where(members, -ranks, -torch.inf)[None], iou_threshold, MAX_SIZE)
    return order[kept.sort().values]
