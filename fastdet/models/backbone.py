"""What the detectors need from the network that extracts their features."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from fastdet.framing import Size


class FeatureMap(NamedTuple):
    channels: int
    size: Size
    stride: int


class Backbone(nn.Module, ABC):
    """Turns normalised images into the feature maps that `maps` describes, finest first."""

    maps: list[FeatureMap]

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def parameters_up_to(self, stride: int) -> Iterator[nn.Parameter]:
        """The parameters of the early layers, whose maps have at most this stride."""


def chain_parameters_up_to(layers: Iterable[nn.Module], stride: int) -> Iterator[nn.Parameter]:
    """`Backbone.parameters_up_to` for layers that run one after another."""
    reached = 1
    for layer in layers:
        step = getattr(layer, "stride", 1)
        reached *= step if isinstance(step, int) else step[0]
        if reached > stride:
            return
        yield from layer.parameters()
