"""Soft-NMS, one box at a time."""

import torch
from torch import Tensor

from fastdet.ops.core.geometry import paired_iou


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    gaussian: bool,
    sigma: float,
    iou_threshold: float,
    score_threshold: float,
) -> tuple[Tensor, Tensor]:
    rows = ((scores >= score_threshold) & boxes.isfinite().all(1)).nonzero()[:, 0]
    current = scores[rows]
    kept_rows, kept_scores = [rows[:0]], [current[:0]]
    while len(rows):
        best = current.argmax(0, keepdim=True)
        kept_rows.append(row := rows[best])
        kept_scores.append(current[best])
        iou = paired_iou(boxes[row], boxes[rows])
        if groups is not None:
            iou = iou.where(groups[rows] == groups[row], 0)
        current = current * ((-iou.square() / sigma).exp() if gaussian else (1 - iou).where(iou >= iou_threshold, 1))
        stays = (current >= score_threshold) & (rows != row)
        rows, current = rows[stays], current[stays]
    return torch.cat(kept_rows), torch.cat(kept_scores)
