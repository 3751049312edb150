"""YOLOv1 (Redmon et al., 2016)."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdet import ops
from fastdet.errors import FastdetError, option_name
from fastdet.framing import Size, SizeLike, parse_size
from fastdet.models.backbone import Backbone, FeatureMap
from fastdet.models.darknet import LEAKY_SLOPE, MAX_WEIGHTS, UNIT_NORMALIZATION, Darknet, is_body, leaky_conv
from fastdet.models.detector import Detector, Normalization
from fastdet.models.losses import YoloLoss
from fastdet.models.pretrained import Pretrained, build_timm
from fastdet.ops.yolo.reference import yolo_candidates

_BOX_SLOTS = 5
_STARTING_ROOT_SIZES = (0.6, 0.25)  # of a cell's first and last box
_CONV_HEAD_WIDTH = 256


class YOLOv1(Detector):
    """You Only Look Once. `forward` gives the grid `[B,S,S,C+5*boxes_per_cell]` that `fastdet.ops` describes.

    Args:
        num_classes: object classes.
        backbone: "darknet" (the paper's 24 convolutions), "tiny", a YAML file or its list, or any timm model's name.
        pretrained: True downloads a timm backbone's ImageNet weights; a path reads them from that file.
        classes: the class names.
        head: "fc" (the paper's; the default on "darknet" and on your own body) or "conv" (far smaller, and better on
            small data; the default on "tiny" and on timm backbones).
        grid_size: cells per side, S.
        boxes_per_cell: B in the paper.
        hidden: the width of the "fc" head.
        dropout: the "fc" head's dropout probability.
        input_size: the side of the input images, or their width and height.
        normalization: mean and standard deviation of the input, if not the backbone's.

    Example:
        >>> YOLOv1(3, "tiny")(torch.zeros(2, 3, 448, 448, dtype=torch.uint8)).shape
        torch.Size([2, 7, 7, 13])
    """

    architecture = "yolov1"
    _first_class_slot = 0

    def __init__(
        self,
        num_classes: int,
        backbone: str | os.PathLike[str] | list[Any] = "darknet",
        *,
        pretrained: Pretrained = False,
        classes: Sequence[str] | None = None,
        head: str | None = None,
        grid_size: int = 7,
        boxes_per_cell: int = 2,
        hidden: int = 4096,
        dropout: float = 0.2,
        input_size: SizeLike = 448,
        normalization: Normalization | None = None,
    ) -> None:
        if head is None:
            head = "fc" if is_body(backbone) and backbone != "tiny" else "conv"
        if head not in ("fc", "conv"):
            raise FastdetError(f"head must be 'fc' or 'conv', got {head!r}")
        if min(boxes_per_cell, hidden) < 1 or not 0 <= dropout < 1:
            raise FastdetError(
                f"{option_name('boxes_per_cell')} and {option_name('hidden')} must be at least 1, and "
                f"{option_name('dropout')} from 0 to below 1"
            )
        size = parse_size("input_size", input_size)
        if not 1 <= grid_size <= min(size):
            rule = f"1 <= {option_name('grid_size')} <= {option_name('input_size')}"
            raise FastdetError(f"Need {rule}, got {grid_size}, {input_size}")
        network, expected = _build_backbone(backbone, size, pretrained)
        super().__init__(num_classes, classes, size, normalization or expected)
        self.backbone = network
        self.grid_size = grid_size
        self.boxes_per_cell = boxes_per_cell
        self._config = {
            "backbone": network.body if isinstance(network, Darknet) else backbone,
            "head": head,
            "grid_size": grid_size,
            "boxes_per_cell": boxes_per_cell,
            "hidden": hidden,
            "dropout": dropout,
            "input_size": self.input_size,
        }
        self._slots = num_classes + _BOX_SLOTS * boxes_per_cell
        self._is_dense = head == "fc"
        last = network.maps[-1]
        self.head = self._dense_head(last, hidden, dropout) if self._is_dense else self._convolutional_head(last)
        self.criterion = YoloLoss(num_classes)

    def _dense_head(self, features: FeatureMap, hidden: int, dropout: float) -> nn.Sequential:
        inputs, outputs = features.channels * math.prod(features.size), self.grid_size**2 * self._slots
        _check_head_size(hidden * (inputs + outputs))
        return nn.Sequential(
            nn.Flatten(),
            nn.Linear(inputs, hidden),
            nn.Dropout(dropout),
            nn.LeakyReLU(LEAKY_SLOPE),
            nn.Linear(hidden, outputs),
        )

    def _convolutional_head(self, features: FeatureMap) -> nn.Sequential:
        width = min(_CONV_HEAD_WIDTH, features.channels)
        _check_head_size(width * self._slots)
        # On a 1 x 1 map a stride changes nothing, but oneDNN then leaves part of the bfloat16 gradient uninitialised.
        across, down = (2 if side >= max(2 * self.grid_size - 1, 2) else 1 for side in features.size)
        layers = leaky_conv(features.channels, width, 3, (down, across))
        if {(features.size[0] - 1) // across + 1, (features.size[1] - 1) // down + 1} != {self.grid_size}:
            layers.append(nn.Upsample((self.grid_size, self.grid_size), mode="bilinear"))
        layers += leaky_conv(width, width, 3)
        # The outputs must be precise within 0..1, and small inputs keep each optimiser step from jolting them.
        nn.init.constant_(layers[-2].get_parameter("weight"), 0.25)
        return nn.Sequential(*layers, nn.Conv2d(width, self._slots, 1))

    def _predict(self, images: Tensor) -> Tensor:
        values: Tensor = self.head(self.backbone(images)[-1])
        if self._is_dense:
            return torch.unflatten(values, 1, (self.grid_size, self.grid_size, self._slots))
        return values.permute(0, 2, 3, 1).contiguous()

    def _targets(self, boxes: Tensor, labels: Tensor) -> Tensor:
        return ops.yolo_targets(boxes, labels, self.num_classes, self.grid_size, self.boxes_per_cell)

    def loss_terms(self, outputs: Tensor, boxes: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        terms: tuple[Tensor, ...] = self.criterion(outputs, self._targets(boxes, labels))
        return terms

    def loss_count(self, boxes: Tensor, labels: Tensor) -> Tensor:
        return labels.new_full((), len(labels))

    def detect(self, outputs: Tensor, **options: Any) -> ops.Detections:
        return ops.yolo_detect(outputs, self.num_classes, **options)

    def candidates(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return yolo_candidates(outputs.float(), self.num_classes)

    def unrepresentable(self, boxes: Tensor, labels: Tensor) -> int:
        """How many truths lose their cell to an earlier one."""
        return int((labels >= 0).sum() - self._targets(boxes, labels)[..., self.num_classes].count_nonzero())

    @torch.no_grad()
    def start_at_background(self) -> None:
        for name in self._output_layers():
            self.get_parameter(f"{name}.weight").normal_(std=0.003)
            cells = self.get_parameter(f"{name}.bias").view(-1, self._slots)
            cells[:, : self.num_classes] = 1 / self.num_classes
            boxes = cells[:, self.num_classes :].view(-1, self.boxes_per_cell, _BOX_SLOTS)
            boxes[..., 0], boxes[..., 1:3] = 0, 0.5
            # Boxes that start alike win objects by chance for ever, and so share one confidence between them.
            boxes[..., 3:] = torch.linspace(*_STARTING_ROOT_SIZES, self.boxes_per_cell)[:, None]

    def config(self) -> dict[str, Any]:
        return dict(self._config)

    def _output_layers(self) -> dict[str, int]:
        return {f"head.{len(self.head) - 1}": self.grid_size**2 if self._is_dense else 1}


def _build_backbone(
    backbone: str | os.PathLike[str] | list[Any], input_size: Size, pretrained: Pretrained
) -> tuple[Backbone, Normalization]:
    if not is_body(backbone):
        return build_timm(str(backbone), input_size, pretrained)
    if pretrained is not False:
        raise FastdetError("A Darknet body has no pretrained weights; use a timm backbone, or a YOLOv1 model file")
    return Darknet(backbone, input_size), UNIT_NORMALIZATION


def _check_head_size(weights: int) -> None:
    if weights > MAX_WEIGHTS:
        raise FastdetError(f"The head would have {weights:,} weights, above the limit of {MAX_WEIGHTS:,}")
