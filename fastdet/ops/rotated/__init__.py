"""Rotated boxes: `cx, cy, w, h` and an angle in degrees, anticlockwise on an image whose y points down.

They are a second form of `box_iou`, `nms` and `batched_nms`. Those families check the arguments and register the
operators `rotated_box_iou` and `rotated_nms`, whose kernels are here.
"""

import torch
from torch import Tensor

from fastdet.ops.core.tracing import quiet_tracer

COLUMNS = 5


def is_rotated(boxes: Tensor) -> bool:
    """Whether an argument that has not been checked yet has five columns."""
    if not isinstance(boxes, Tensor) or not (shape := boxes.shape):
        return False
    if type(columns := shape[-1]) is int:
        return columns == COLUMNS
    with quiet_tracer():  # a trace holds one operator, which refuses the other kind of box
        return bool(columns == COLUMNS)


def to_cxcywhr(boxes: Tensor, fmt: str) -> Tensor:
    """From torchvision's `xywhr` or `xyxyxyxy`. TorchScript compiles this."""
    if fmt == "xywhr":
        x, y, width, height, degrees = boxes.unbind(-1)
        cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
        x, y = x + (width * cos + height * sin) / 2, y + (height * cos - width * sin) / 2
    else:
        x1, y1, x2, y2, x3, y3, _, _ = boxes.unbind(-1)
        x, y, degrees = (x1 + x3) / 2, (y1 + y3) / 2, torch.atan2(y1 - y2, x2 - x1).rad2deg()
        width, height = torch.hypot(x2 - x1, y2 - y1), torch.hypot(x3 - x2, y3 - y2)
    return torch.stack([x, y, width, height, degrees], dim=-1)
