"""SSD (Liu et al., 2016)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdet import ops
from fastdet.errors import FastdetError, option_name
from fastdet.framing import SizeLike, parse_size
from fastdet.models.detector import Detector, Normalization
from fastdet.models.layers import he_initialize
from fastdet.models.losses import MultiBoxLoss
from fastdet.models.pretrained import Pretrained, build_timm, build_vgg16
from fastdet.models.priors import PriorLayout
from fastdet.models.ssd_necks import PaperNeck, PoolingNeck, TopDownNeck
from fastdet.ops.detection.reference import ssd_candidates

MIN_INPUT_SIDE = 64
_OFFSETS = 4
_PAPER_VARIANCES = (0.1, 0.2)
_STARTING_OBJECT_PROBABILITY = 0.01
_USABLE_IOU = 0.25  # a square with half the side of its prior
_TRUTHS_AT_ONCE = 1024  # bounds the IoU matrix to about 35 MB


class SSDOutputs(NamedTuple):
    offsets: Tensor  #: [B,P,4]
    logits: Tensor  #: [B,P,num_classes+1], the background first


class SSD300(Detector):
    """The Single Shot MultiBox Detector, by default for 300 x 300 images.

    Args:
        num_classes: object classes, without the background.
        backbone: "vgg16" for the paper's network, or any timm model's name.
        pretrained: True downloads the backbone's ImageNet weights; a path reads them from that file.
        classes: the class names.
        input_size: the side of the input images, or their width and height. With VGG16, 512 is the paper's SSD512.
        shared_head: with a timm backbone, let one head predict on every level. What it learns at one size then serves
            all, which suits small sets.
        priors: a `PriorLayout`, or those of its fields that should differ from the defaults. Maps and steps default to
            the backbone's.
        variances: the scales of the centre and size offsets, in the loss and in decoding.
        normalization: mean and standard deviation of the input, if not the backbone's.

    Example:
        >>> model = SSD300(20)
        >>> outputs = model(torch.zeros(1, 3, 300, 300, dtype=torch.uint8))
        >>> outputs.logits.shape
        torch.Size([1, 8732, 21])
    """

    architecture = "ssd300"
    _first_class_slot = _OFFSETS + 1

    priors: Tensor

    def __init__(
        self,
        num_classes: int,
        backbone: str = "vgg16",
        *,
        pretrained: Pretrained = False,
        classes: Sequence[str] | None = None,
        input_size: SizeLike = 300,
        shared_head: bool = False,
        priors: PriorLayout | Mapping[str, Any] | None = None,
        variances: tuple[float, float] = _PAPER_VARIANCES,
        normalization: Normalization | None = None,
    ) -> None:
        if len(variances) != 2 or not all(0 < variance < math.inf for variance in variances):
            raise FastdetError(f"variances must be two positive numbers, got {variances}")
        is_paper = backbone == "vgg16"
        if is_paper and shared_head:
            raise FastdetError(f"{option_name('shared_head')} needs a timm backbone, such as resnet18.a1_in1k")
        size = parse_size("input_size", input_size, MIN_INPUT_SIDE)
        network, expected = build_vgg16(size, pretrained) if is_paper else build_timm(backbone, size, pretrained)
        super().__init__(num_classes, classes, size, normalization or expected)
        self.backbone_name, self.shared_head = backbone, shared_head
        self.backbone = network
        self.neck = (PaperNeck if is_paper else PoolingNeck if shared_head else TopDownNeck)(network.maps, size)
        lay_out = PriorLayout.for_shared_head if shared_head else PriorLayout.for_maps
        usual = lay_out(size, self.neck.cells, self.neck.steps)
        if not isinstance(priors, PriorLayout):
            priors = replace(usual, **(priors or {}))
        priors = replace(priors, input_size=size)
        if priors.maps != usual.maps:
            raise FastdetError(f"The priors are for maps {priors.maps}, but {backbone} gives {usual.maps}")
        if shared_head and len(set(priors.per_cell)) > 1:
            raise FastdetError(f"A shared head needs as many ratios on every level, got {priors.ratios}")
        self.prior_layout = priors
        self.register_buffer("priors", priors.generate(), persistent=False)
        # One convolution per source gives each prior's offsets and logits together, so a source is read once.
        self._slots = self._first_class_slot + num_classes
        self.heads = nn.ModuleList()
        for inputs, per_cell in zip(self.neck.channels[: 1 if shared_head else None], priors.per_cell, strict=False):
            head = nn.Conv2d(inputs, per_cell * self._slots, 3, padding=1)
            he_initialize(head)
            self.heads.append(head)
        self.criterion = MultiBoxLoss(variances=variances)

    def _predict(self, images: Tensor) -> SSDOutputs:
        sources = self.neck(self.backbone(images))
        levels = [head(source).permute(0, 2, 3, 1).flatten(1) for head, source in zip(cycle(self.heads), sources)]
        values = torch.unflatten(torch.cat(levels, dim=1), 1, (-1, self._slots))
        offsets, logits = torch.split(values, [_OFFSETS, self._slots - _OFFSETS], dim=2)
        return SSDOutputs(offsets.contiguous(), logits.contiguous())

    def loss_terms(self, outputs: SSDOutputs, boxes: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        terms: tuple[Tensor, ...] = self.criterion(*outputs, self.priors, boxes, labels)
        return terms

    def loss_count(self, boxes: Tensor, labels: Tensor) -> Tensor:
        return (ops.match_priors(self.priors, boxes, labels, self.criterion.iou_threshold) >= 0).sum()

    def detect(self, outputs: SSDOutputs, **options: Any) -> ops.Detections:
        return ops.ssd_detect(*outputs, self.priors, variances=self.criterion.variances, **options)

    def candidates(self, outputs: SSDOutputs) -> tuple[Tensor, Tensor]:
        offsets, logits = outputs
        return ssd_candidates(offsets, logits, self.priors, *self.criterion.variances)

    def unrepresentable(self, boxes: Tensor, labels: Tensor) -> int:
        """How many truths are too small or thin for every prior: their best IoU is under 0.25."""
        centres, sizes = self.priors.chunk(2, dim=1)
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)
        chunks = torch.split(boxes[labels >= 0], _TRUTHS_AT_ONCE)
        return sum(int((ops.box_iou(chunk, corners).amax(dim=1) < _USABLE_IOU).sum()) for chunk in chunks)

    def fit_priors(self, boxes: Tensor) -> None:
        """Shrink the priors to suit the small ones among `boxes [...,4]`. Do this before training."""
        self.prior_layout = self.prior_layout.fitted_to(boxes)
        self.priors = self.prior_layout.generate().to(self.priors)

    @torch.no_grad()
    def start_at_background(self) -> None:
        odds = self.num_classes * (1 - _STARTING_OBJECT_PROBABILITY) / _STARTING_OBJECT_PROBABILITY
        for name in self._output_layers():
            self.get_parameter(f"{name}.weight").normal_(std=0.003)
            self.get_parameter(f"{name}.bias").zero_().view(-1, self._slots)[:, _OFFSETS] = math.log(odds)

    def config(self) -> dict[str, Any]:
        priors = {name: value for name, value in asdict(self.prior_layout).items() if name != "input_size"}
        config: dict[str, Any] = {"backbone": self.backbone_name, "input_size": self.input_size, "priors": priors}
        config |= {"shared_head": True} if self.shared_head else {}
        variances = tuple(getattr(self.criterion, "variances", _PAPER_VARIANCES))  # users may bring their own loss
        return config if variances == _PAPER_VARIANCES else config | {"variances": variances}

    def _output_layers(self) -> dict[str, int]:
        return {
            f"heads.{level}": per_cell for level, per_cell in enumerate(self.prior_layout.per_cell[: len(self.heads)])
        }
