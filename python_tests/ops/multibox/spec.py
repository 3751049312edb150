from types import SimpleNamespace

import torch
from torchvision.models.detection.ssd import SSD
from torchvision.ops import box_convert

from python_tests.ops.coding.spec import CODER
from python_tests.ops.specs import Spec, call
from python_tests.ops.support import reference, ssd_case


class Subclass(torch.Tensor):
    """As torchvision's `tv_tensors`."""


def random(case):
    batch, classes = case.size(4), case.size(100)
    offsets, logits, priors, _, _ = ssd_case(batch, case.size(case.largest // 2), 0, classes, case.dtype)
    options = {"iou_threshold": case.threshold(), "ratio": case.choice([0, 0.7, 3, 1000])}
    return call(offsets, logits, priors, *case.truths(batch, classes), **options)


def torchvision_loss(offsets, logits, priors, boxes, labels):
    """torchvision's loss on our matches, which have tests of their own."""
    model = SimpleNamespace(box_coder=CODER, neg_to_pos_ratio=3)
    targets = [{"boxes": image, "labels": classes + 1} for image, classes in zip(boxes, labels, strict=True)]
    anchors = [box_convert(priors, "cxcywh", "xyxy")] * len(boxes)
    outputs = {"bbox_regression": offsets, "cls_logits": logits}
    losses = SSD.compute_loss(model, targets, outputs, anchors, list(reference.match_priors(priors, boxes, labels)))
    return losses["bbox_regression"], losses["classification"]


SPECS = {
    "multibox_loss": Spec(
        example=lambda size: call(*ssd_case(*size)),
        random=random,
        oracle=torchvision_loss,
        differentiable=2,
        free_axes={"logits": [2]},
        bad_values=[
            ("ratio", None, TypeError),
            ("labels", torch.full((2, 5), 3), ValueError),
            ("labels", torch.full((2, 5), 3).as_subclass(Subclass), ValueError),
            ("labels", torch.full((2, 5), -100), ValueError),
            ("priors", torch.ones(71, 4), ValueError),
        ],
    )
}
