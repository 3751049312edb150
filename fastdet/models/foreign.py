"""SSD300 checkpoints of other projects, recognised by their keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.models.detector import Normalization
from fastdet.models.priors import PriorLayout
from fastdet.models.ssd import SSD300
from fastdet.models.vgg import CAFFE_NORMALIZATION, SEQUENTIAL_INDICES, TORCHVISION_CAFFE_NORMALIZATION, VGG16

_VOC_NAMES = (
    "aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,motorbike,person,pottedplant,"
    "sheep,sofa,train,tvmonitor"
)
# By COCO category id from 1. Ten ids were never labelled, but torchvision's model has a column for each.
_COCO_NAMES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,,"
    "wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,"
    "couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,"
    "sink,refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
_COCO_SIZES = (21, 45, 99, 153, 207, 261, 315)


class _Layout(NamedTuple):
    """Where a project keeps each part, and what its models assume."""

    l2norm: str
    convolutions: list[str]  # VGG16's fifteen, then the eight extras
    offsets: str
    logits: str
    priors: PriorLayout
    normalization: Normalization
    usual_classes: list[str]


_SSD_PYTORCH = _Layout(
    l2norm="L2Norm.weight",
    convolutions=[f"vgg.{index}" for index in SEQUENTIAL_INDICES] + [f"extras.{index}" for index in range(8)],
    offsets="loc",
    logits="conf",
    priors=PriorLayout(),
    normalization=CAFFE_NORMALIZATION,
    usual_classes=_VOC_NAMES.split(","),
)
_TORCHVISION = _Layout(
    l2norm="backbone.scale_weight",
    convolutions=[f"backbone.features.{index}" for index in SEQUENTIAL_INDICES[:10]]
    + [f"backbone.extra.0.{index}" for index in ("1", "3", "5", "7.1", "7.3")]
    + [f"backbone.extra.{pair}.{index}" for pair in range(1, 5) for index in (0, 2)],
    offsets="head.regression_head.module_list",
    logits="head.classification_head.module_list",
    priors=PriorLayout(sizes=_COCO_SIZES, clamp_centres=False),
    normalization=TORCHVISION_CAFFE_NORMALIZATION,
    usual_classes=[name or f"unused_{number}" for number, name in enumerate(_COCO_NAMES.split(","), start=1)],
)


def import_ssd(weights: Mapping[str, Tensor], priors: PriorLayout | Mapping[str, Any] | None = None) -> SSD300 | None:
    """The model in an ssd.pytorch or torchvision checkpoint, or None if the keys are neither's.

    Checkpoints do not record their priors. `priors` replaces the project's own, or some of their fields.
    """
    layout = next((layout for layout in (_SSD_PYTORCH, _TORCHVISION) if layout.l2norm in weights), None)
    if layout is None:
        return None
    changes = priors if isinstance(priors, Mapping) else {}
    if not isinstance(priors, PriorLayout):
        priors = replace(layout.priors, **changes)
        # ssd.pytorch takes its COCO settings for any number of columns but VOC's 21.
        if "sizes" not in changes and len(weights[f"{layout.logits}.0.bias"]) != 21 * priors.per_cell[0]:
            priors = replace(priors, sizes=_COCO_SIZES)
    per_cell = priors.per_cell
    num_classes = len(weights[f"{layout.logits}.0.bias"]) // per_cell[0] - 1
    classes = layout.usual_classes if num_classes == len(layout.usual_classes) else None
    model = SSD300(num_classes, classes=classes, priors=priors, normalization=layout.normalization)
    assert isinstance(model.backbone, VGG16)
    ours = [f"backbone.{name}" for name in model.backbone.convolution_names()]
    ours += [f"neck.extras.{pair}.{index}" for pair in range(4) for index in (0, 1)]

    left = dict(weights)
    renamed: dict[str, Any] = {"neck.l2norm.weight": left.pop(layout.l2norm)}
    for kind in ("weight", "bias"):
        for name, theirs in zip(ours, layout.convolutions, strict=True):
            renamed[f"{name}.{kind}"] = left.pop(f"{theirs}.{kind}")
        for level, count in enumerate(per_cell):
            parts = [left.pop(f"{head}.{level}.{kind}") for head in (layout.offsets, layout.logits)]
            by_prior = torch.cat([torch.unflatten(part, 0, (count, -1)) for part in parts], dim=1)
            renamed[f"heads.{level}.{kind}"] = by_prior.flatten(0, 1)
    if surplus := [key for key in left if key.endswith(".weight")]:  # an SSD512, for one
        raise ValueError(f"it has layers that SSD300 lacks: {', '.join(surplus)}")
    model.load_state_dict(renamed)
    return model
