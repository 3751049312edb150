import torchvision

from python_tests.ops.specs import Spec, call
from python_tests.ops.support import random_boxes

REDUCTIONS = ("none", "mean", "sum")


def random_pairs(case):
    shape = case.size(3), case.size()
    return call(case.boxes(*shape), case.boxes(*shape), case.choice(REDUCTIONS), case.choice([0, 1e-7, 0.1]))


def spec(name, reduction):
    def example(size):
        return call(*random_boxes(2, size.batch, size.rows, largest=0.6).unbind(), reduction=reduction)

    return Spec(
        example=example,
        random=random_pairs,
        oracle=getattr(torchvision.ops, name),
        differentiable=2,
        scripts=True,
        onnx=True,
        integers=("boxes1", "boxes2"),
        free_axes={"boxes1": [0], "boxes2": [0]},  # a size of 1 broadcasts
        bad_values=[("reduction", "max", ValueError), ("eps", -1, ValueError)],
    )


# The three share their code, so each takes one reduction through the generic tests.
LOSSES = ("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss")
SPECS = {name: spec(name, reduction) for name, reduction in zip(LOSSES, REDUCTIONS, strict=True)}
