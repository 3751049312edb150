"""Boxes as offsets from priors, and back."""

import torch
from torch import Tensor

from fastdet.ops.core.geometry import MAX_LOG_SCALE, MIN_SIZE_RATIO, corners


def encode_boxes(boxes: Tensor, priors: Tensor, centre_variance: float, size_variance: float) -> Tensor:
    low, high = boxes[..., :2], boxes[..., 2:]
    shifts = ((low + high) / 2 - priors[:, :2]) / (centre_variance * priors[:, 2:])
    scales = ((high - low) / priors[:, 2:]).clamp(min=MIN_SIZE_RATIO).log() / size_variance
    return torch.cat([shifts, scales], dim=-1)


def decode_boxes(offsets: Tensor, priors: Tensor, centre_variance: float, size_variance: float) -> Tensor:
    centres = priors[:, :2] + offsets[..., :2] * centre_variance * priors[:, 2:]
    sizes = priors[:, 2:] * (offsets[..., 2:] * size_variance).clamp(max=MAX_LOG_SCALE).exp()
    return corners(centres, sizes)
