"""A validator and a predictor that suppress first, and pass the detections on as an end-to-end model's output.

Ultralytics only filters such an output, so everything after NMS stays its own code.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from ultralytics.cfg import get_cfg
from ultralytics.models.yolo.detect import DetectionPredictor, DetectionValidator

from fastdet import ops
from fastdet.adapters.checks import known_interface, require_same, trial

MAX_CANDIDATES = 30_000
# An end-to-end output is `[B,K,6]`: corners, score and class. Ultralytics knows it by this width.
END_TO_END_WIDTH = 6


class Validator(DetectionValidator):
    def postprocess(self, preds: Any) -> Any:
        if not getattr(self, "end2end", False):
            agnostic = self.args.single_cls or self.args.agnostic_nms
            preds = _suppress(preds, self.args, self.args.iou, agnostic, best_class_only=False)
        return super().postprocess(preds)


class Predictor(DetectionPredictor):
    def postprocess(self, preds: Any, img: Any, orig_imgs: Any, **kwargs: Any) -> Any:
        # A tracker that re-identifies by the network's features needs the host's own indices into them.
        if not getattr(self.model, "end2end", False) and getattr(self, "_feats", None) is None:
            iou = kwargs.get("iou", self.args.iou)
            preds = _suppress(preds, self.args, iou, self.args.agnostic_nms, True, self.args.classes)
        return super().postprocess(preds, img, orig_imgs, **kwargs)


def _suppress(
    outputs: Any,
    settings: Any,
    iou: float,
    agnostic: bool,
    best_class_only: bool,
    classes: Sequence[int] | int | None = None,
) -> Tensor:
    raw: Tensor = outputs[0] if isinstance(outputs, list | tuple) else outputs
    if raw.shape[-1] == END_TO_END_WIDTH:
        return raw
    scores = raw[:, 4:]
    if classes is not None:
        # A point whose best class is unwanted goes, and does not fall back on its second best.
        scores = scores * torch.isin(scores.max(1, keepdim=True).indices, torch.tensor(classes, device=raw.device))
    found = ops.multiclass_nms(
        raw[:, :4].mT,
        scores.mT,
        fmt="cxcywh",
        score_threshold=settings.conf,
        iou_threshold=iou,
        max_detections=settings.max_det,
        max_candidates=MAX_CANDIDATES,
        class_agnostic=agnostic,
        best_class_only=best_class_only,
    )
    # Padding scores 0, which no threshold lets through.
    return torch.cat([found.boxes, found.scores[..., None], found.labels[..., None]], 2).float()


def check() -> None:
    """Refuse a release whose validator or predictor keeps other boxes."""
    with known_interface("ultralytics", "NMS"), trial():
        # Whole pixels, because the host moves each class far away from the others, which rounds fractions.
        raw = torch.cat([2 * torch.randint(10, 25, (1, 4, 60)), torch.rand(1, 4, 60)], 1)
        for settings in ({}, {"agnostic_nms": True, "classes": [0, 2]}, {"single_cls": True, "max_det": 5}):
            args = get_cfg(overrides={"conf": 0.6, "iou": 0.4321} | settings)
            for ours, theirs in ((Validator, DetectionValidator), (Predictor, DetectionPredictor)):
                require_same(_detect(ours, args, raw), _detect(theirs, args, raw), host="ultralytics", part="NMS")


def _detect(cls: type, args: Any, raw: Tensor) -> Any:
    # Their constructors would make folders.
    runner: Any = object.__new__(cls)
    runner.args, runner.end2end, runner.model = args, False, SimpleNamespace(end2end=False)
    if isinstance(runner, DetectionValidator):
        return runner.postprocess(raw.clone())
    runner.construct_results = lambda detections, *_: detections
    return runner.postprocess(raw.clone(), None, [])
