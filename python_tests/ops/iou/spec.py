import torch

from python_tests.ops.oracles import iou
from python_tests.ops.specs import Spec, call
from python_tests.ops.support import random_boxes


def random_pairs(case):
    batch = case.size(4)
    return call(case.boxes(batch, case.size(300)), case.boxes(batch, case.size(300)))


def all_pairs(boxes1, boxes2):
    images = zip(boxes1.numpy(), boxes2.numpy(), strict=True)
    return torch.tensor([[[iou(a, b) for b in second] for a in first] for first, second in images])


SPECS = {
    "box_iou": Spec(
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
        bad_values=[("fmt", "yxyx", ValueError)],
    )
}
