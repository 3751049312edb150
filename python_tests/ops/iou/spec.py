from dataclasses import replace

import torch
import torchvision

from python_tests.ops.oracles import iou
from python_tests.ops.specs import Spec, call
from python_tests.ops.support import random_boxes


def random_pairs(case):
    batch = case.size(4)
    return call(case.boxes(batch, case.size(300)), case.boxes(batch, case.size(300)))


def random_moderate_pairs(case):
    """Beside coordinates of 1e30 or 1e-30, a penalty's gradient is all rounding. Values have their own test."""
    boxes = random_pairs(case).arguments
    return call(*[x.where(~x.isfinite() | (x == 0) | (x.abs().log10().abs() < 20), 100) for x in boxes])


def all_pairs(boxes1, boxes2):
    images = zip(boxes1.numpy(), boxes2.numpy(), strict=True)
    return torch.tensor([[[iou(a, b) for b in second] for a in first] for first, second in images])


VARIANTS = ("generalized_box_iou", "distance_box_iou", "complete_box_iou")
PAIRWISE = Spec(
    example=lambda size: call(random_boxes(size.batch, size.rows), random_boxes(size.batch, size.truths)),
    random=random_pairs,
    oracle=all_pairs,
    differentiable=2,
    twice_differentiable=True,
    exact=True,
    scripts=True,
    onnx=True,
    integers=("boxes1", "boxes2"),
    free_axes={"boxes1": [0, 1], "boxes2": [0, 1]},
)
VARIANT = replace(PAIRWISE, random=random_moderate_pairs)
BAD_EPS = [("eps", -1e-7, ValueError), ("eps", "small", TypeError)]
SPECS = {
    "box_iou": replace(PAIRWISE, bad_values=[("fmt", "yxyx", ValueError)]),
    "generalized_box_iou": replace(VARIANT, oracle=torchvision.ops.generalized_box_iou),
    "distance_box_iou": replace(VARIANT, oracle=torchvision.ops.distance_box_iou, bad_values=BAD_EPS),
    "complete_box_iou": replace(VARIANT, oracle=torchvision.ops.complete_box_iou, exact=False, bad_values=BAD_EPS),
}
