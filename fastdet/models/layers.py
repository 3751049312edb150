"""Layers that the detectors share."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ConvReLU(nn.Conv2d):
    """A convolution and ReLU with He initialisation."""

    def reset_parameters(self) -> None:
        he_initialize(self)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features).relu_()


class L2Norm(nn.Module):
    """Scales each position's channels to unit length, then by a learned factor per channel. Never in a half."""

    _EPSILON = 1e-10

    def __init__(self, channels: int, scale: float = 20.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels,), scale))

    def forward(self, features: Tensor) -> Tensor:
        # x / |x| is rms_norm(x) / sqrt(channels), which is one kernel each way on a GPU.
        channels = self.weight.shape[0]
        rows = features.permute(0, 2, 3, 1).to(self.weight.dtype)
        scaled = F.rms_norm(rows, (channels,), self.weight / math.sqrt(channels), self._EPSILON**2 / channels)
        return scaled.permute(0, 3, 1, 2)


def he_initialize(layer: nn.Conv2d) -> None:
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int | tuple[int, int] = 1, padding: int | None = None
) -> list[nn.Module]:
    """A convolution and its batch norm. The default padding keeps the size."""
    padding = kernel // 2 if padding is None else padding
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False), nn.BatchNorm2d(outputs)]
