"""Whether the installed torchvision computes what the adapter does, tried on a toy detector of the same kind."""

from collections.abc import Mapping
from types import CodeType
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

from fastdet.adapters.checks import UnsupportedModelError, require_same, trial
from fastdet.adapters.torchvision.overriding import Accelerated

SIZE, CHANNELS, CLASSES = 48, 32, 4

# The attributes that torchvision's replaced methods read. A new one could be a setting whose default changes nothing.
KNOWN_ATTRIBUTES = {
    "BELOW_LOW_THRESHOLD",
    "BETWEEN_THRESHOLDS",
    "_has_warned",
    "allow_low_quality_matches",
    "box_coder",
    "box_similarity",
    "detections_per_img",
    "high_threshold",
    "low_threshold",
    "min_size",
    "neg_to_pos_ratio",
    "nms_thresh",
    "proposal_matcher",
    "score_thresh",
    "topk_candidates",
    "training",
}


class _Backbone(nn.Module):
    out_channels = CHANNELS

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        sides = {"0": SIZE // 8, "1": SIZE // 16}
        return {name: torch.randn(len(images), CHANNELS, side, side).to(images) for name, side in sides.items()}


def compare_with_host(kind: type, parts: Mapping[str, type[Accelerated]]) -> None:
    with trial():
        model = _toy_detector(kind).double()
    theirs = _results(model)
    if kind is detection.RetinaNet:
        for path in ("head", "head.classification_head"):
            _require_known_settings(model.get_submodule(path), ["compute_loss"])
    for path, accelerated in parts.items():
        module = model.get_submodule(path)
        _require_known_settings(module, accelerated.replaced)
        if matcher := getattr(module, "proposal_matcher", None):
            _require_known_settings(matcher, ["__call__"])
        module.__class__ = accelerated
    ours = _results(model)
    for part in theirs:
        require_same(ours[part], theirs[part], host="torchvision", part=part)


def _require_known_settings(part: object, methods: list[str]) -> None:
    for method in methods:
        if unknown := (vars(part).keys() & _names_in(getattr(part, method).__code__)) - KNOWN_ATTRIBUTES:
            raise UnsupportedModelError(
                f"{type(part).__name__}.{method} in torchvision {torchvision.__version__} has the setting "
                f"{min(unknown)}, which fastdet does not know"
            )


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _toy_detector(kind: type) -> nn.Module:
    backbone: Any = _Backbone()
    sizes = {"min_size": SIZE, "max_size": SIZE, "size_divisible": 16}
    anchors = AnchorGenerator(((12,), (24,)), ((0.5, 1.0),) * 2)
    model: nn.Module
    if kind is detection.ssd.SSD:
        backbone.out_channels = [CHANNELS] * 2
        model = kind(backbone, DefaultBoxGenerator([[2], [2]], 0.2, 0.6), (SIZE, SIZE), CLASSES, topk_candidates=20)
    elif kind is detection.RetinaNet:
        model = kind(backbone, CLASSES, anchor_generator=anchors, score_thresh=0.01, topk_candidates=40, **sizes)
    elif kind is detection.FCOS:
        points = AnchorGenerator(((8,), (16,)), ((1.0,),) * 2)
        head = detection.fcos.FCOSHead(CHANNELS, 1, CLASSES, num_convs=0)
        model = kind(
            backbone, CLASSES, anchor_generator=points, head=head, score_thresh=0.07, topk_candidates=30, **sizes
        )
    else:
        model = detection.FasterRCNN(
            backbone,
            rpn_anchor_generator=anchors,
            rpn_pre_nms_top_n_train=40,
            rpn_pre_nms_top_n_test=40,
            box_roi_pool=MultiScaleRoIAlign(["0"], 1, 1),
            box_head=nn.Flatten(),
            box_predictor=FastRCNNPredictor(CHANNELS, CLASSES),
            box_score_thresh=0.2,
            **sizes,
        )
    return model


def _results(model: nn.Module) -> dict[str, Any]:
    with trial(), torch.no_grad():
        images = [torch.zeros(3, SIZE, SIZE).double(), torch.zeros(3, SIZE - 9, SIZE).double()]
        boxes = torch.tensor([[3.1, 5.3, 29.2, 31.7], [3.6, 4.9, 28.5, 32.4], [30.3, 2.2, 45.9, 13.4], [9, 34, 14, 41]])
        labels = torch.tensor([1, 3, 2, 1])
        targets = [{"boxes": boxes[:count].double(), "labels": labels[:count]} for count in (4, 0)]
        return {"loss": model.train()(images, targets), "detections": model.eval()(images)}
