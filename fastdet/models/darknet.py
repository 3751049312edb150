"""YOLOv1's convolutional body, built from a list that a YAML file holds."""

import copy
import os
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastdet.errors import FastdetError
from fastdet.framing import Size, size_name
from fastdet.models.backbone import Backbone, FeatureMap, chain_parameters_up_to
from fastdet.models.detector import Normalization
from fastdet.models.layers import conv_norm
from fastdet.yaml_files import load_yaml

UNIT_NORMALIZATION = Normalization((0.0, 0.0, 0.0), (255.0, 255.0, 255.0))
LEAKY_SLOPE = 0.1
MAX_LAYERS = 1_000
MAX_WEIGHTS = 1_000_000_000  # in the body, and again in the head
MAX_ACTIVATIONS = 1_000_000_000  # per image, over all layers

_KEY = "yolov1_architecture"
_POOL = "M"
_SHIPPED = {name: Path(__file__).with_name("bodies") / f"{name}.yaml" for name in ("darknet", "tiny")}


class _Layer(NamedTuple):
    kernel: int
    channels: int | None  # None for a pool
    stride: int
    padding: int


def is_body(backbone: str | os.PathLike[str] | list[Any]) -> bool:
    """Whether `backbone` is a Darknet body (a shipped name, a YAML file or the list itself), not a timm name."""
    return not isinstance(backbone, str) or backbone in _SHIPPED or backbone.lower().endswith((".yaml", ".yml"))


class Darknet(Backbone):
    """Convolutions with batch norm and leaky ReLU, and max pools. The body is checked before anything is allocated."""

    def __init__(self, body: str | os.PathLike[str] | list[Any], input_size: Size) -> None:
        super().__init__()
        source = "The YOLOv1 body" if isinstance(body, list) else str(body)
        self.body = copy.deepcopy(body) if isinstance(body, list) else read_body(source)
        layers = _expand(self.body, source)
        self.maps = [_measure(layers, input_size, source)]
        self.layers = nn.Sequential()
        inputs = 3
        for kernel, channels, stride, padding in layers:
            if channels is None:
                self.layers.append(nn.MaxPool2d(kernel))
            else:
                self.layers.extend(leaky_conv(inputs, channels, kernel, stride, padding))
                inputs = channels

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.layers(images)]

    def parameters_up_to(self, stride: int) -> Iterator[nn.Parameter]:
        return chain_parameters_up_to(self.layers, stride)


def leaky_conv(
    inputs: int, outputs: int, kernel: int, stride: int | tuple[int, int] = 1, padding: int | None = None
) -> list[nn.Module]:
    return [*conv_norm(inputs, outputs, kernel, stride, padding), nn.LeakyReLU(LEAKY_SLOPE, inplace=True)]


def read_body(name: str) -> list[Any]:
    """The list in the shipped body of this name, or else in this YAML file."""
    path = _SHIPPED.get(name, Path(name))
    content = load_yaml(path)
    body = content.get(_KEY) if isinstance(content, dict) else None
    if not isinstance(body, list):
        raise FastdetError(f"{path} needs a list under the key {_KEY}")
    return body


def _is_convolution(entry: Any) -> bool:
    is_four_integers = isinstance(entry, list | tuple) and len(entry) == 4 and all(type(n) is int for n in entry)
    return is_four_integers and min(entry[:3]) >= 1 and entry[3] >= 0


def _is_repeat(entry: Any) -> bool:
    is_triple = isinstance(entry, list | tuple) and len(entry) == 3
    return is_triple and all(map(_is_convolution, entry[:2])) and type(entry[2]) is int and entry[2] >= 1


def _expand(body: list[Any], source: str) -> list[_Layer]:
    layers: list[_Layer] = []
    problems = []
    for number, entry in enumerate(body, start=1):
        if entry == _POOL:
            layers.append(_Layer(2, None, 2, 0))
        elif _is_convolution(entry):
            layers.append(_Layer(*entry))
        elif _is_repeat(entry):
            layers += [_Layer(*entry[0]), _Layer(*entry[1])] * min(entry[2], MAX_LAYERS)
        else:
            problems.append(f"\n  entry {number}: {reprlib.repr(entry)}")
        if len(layers) + len(problems) > MAX_LAYERS:
            raise FastdetError(f"{source} has more than {MAX_LAYERS:,} layers")
    if problems:
        raise FastdetError(
            f"{source} has entries that are not [kernel, out_channels, stride, padding], {_POOL} or "
            f"[convolution, convolution, times], in positive whole numbers (padding may be 0):{''.join(problems)}"
        )
    if all(layer.channels is None for layer in layers):
        raise FastdetError(f"{source} has no convolution")
    return layers


def _measure(layers: list[_Layer], input_size: Size, source: str) -> FeatureMap:
    """The last map's shape, once the body is known to fit the input and the limits."""
    channels, (width, height), total_stride = 3, input_size, 1
    weights = activations = 0
    for number, (kernel, outputs, stride, padding) in enumerate(layers, start=1):
        width, height = ((side + 2 * padding - kernel) // stride + 1 for side in (width, height))
        if min(width, height) < 1:
            raise FastdetError(f"{source} leaves nothing of a {size_name(input_size)} image at layer {number}")
        weights += channels * (outputs or 0) * kernel**2
        channels, total_stride = outputs or channels, total_stride * stride
        activations += channels * width * height
        if weights > MAX_WEIGHTS:
            raise FastdetError(f"{source} has more than {MAX_WEIGHTS:,} weights")
        if activations > MAX_ACTIVATIONS:
            raise FastdetError(f"{source} has more than {MAX_ACTIVATIONS:,} activations per image")
    return FeatureMap(channels, (width, height), total_stride)
