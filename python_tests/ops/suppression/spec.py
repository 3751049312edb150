from functools import partial

import torch

from python_tests.ops.oracles import iou
from python_tests.ops.specs import Spec, call
from python_tests.ops.support import NAN, clustered_boxes


def example(size, grouped):
    groups = [torch.randint(size.classes + 1, (size.rows,))] if grouped else []
    return call(clustered_boxes(size.rows, size.rows // 8 + 1), torch.rand(size.rows), *groups, 0.5)


def random(case, grouped):
    count = case.size()
    groups = [torch.randint(case.size(), (count,)) * case.choice([1, -(2**40)])] if grouped else []
    return call(case.boxes(count), case.spoil(torch.randn(count)), *groups, case.threshold())


def greedy(boxes, scores, groups, threshold):
    boxes, kept = boxes.numpy(), []
    for row in sorted(range(len(boxes)), key=lambda row: -scores[row]):
        if not any(groups[other] == groups[row] and iou(boxes[other], boxes[row]) > threshold for other in kept):
            kept.append(row)
    return torch.tensor(kept)


SHARED = {"exact": True, "fixed_shape": False, "scripts": True, "onnx": True}
SPECS = {
    "nms": Spec(
        example=partial(example, grouped=False),
        random=partial(random, grouped=False),
        oracle=lambda boxes, scores, threshold: greedy(boxes, scores, [0] * len(boxes), threshold),
        bad_values=[
            ("iou_threshold", 45, ValueError),
            ("iou_threshold", NAN, ValueError),
            ("iou_threshold", torch.ones(2), TypeError),
        ],
        **SHARED,
    ),
    "batched_nms": Spec(
        example=partial(example, grouped=True),
        random=partial(random, grouped=True),
        oracle=greedy,
        integers=("idxs",),
        bad_values=[("iou_threshold", "0.5", TypeError), ("idxs", None, TypeError)],
        **SHARED,
    ),
}
