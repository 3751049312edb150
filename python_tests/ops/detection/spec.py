import torch

from python_tests.ops.coding.spec import CODER, by_torchvision
from python_tests.ops.oracles import detect
from python_tests.ops.random_cases import SPECIAL
from python_tests.ops.specs import Spec, call
from python_tests.ops.support import NAN, clustered_boxes, ssd_case


def example_options(size):
    return {"max_detections": 8 * size.truths}


def scored_boxes(size):
    boxes = clustered_boxes(size.batch * size.rows, size.rows // 8 + 1).view(size.batch, size.rows, 4)
    return call(boxes, torch.rand(size.batch, size.rows, size.classes), **example_options(size))


def random_scored_boxes(case):
    batch, rows, classes = case.size(3), case.size(case.largest // 3), case.size(12)
    boxes = case.boxes(batch, rows, classes) if case.random() < 0.3 else case.boxes(batch, rows)
    forms = {"max_candidates": case.size(), "best_class_only": True, "fmt": "cxcywh", "overlap": "ios"}
    options = case.detection_options() | {name: value for name, value in forms.items() if case.random() < 0.3}
    return call(boxes, case.spoil(torch.rand(batch, rows, classes)), **options)


def random_ssd_outputs(case):
    offsets, logits, priors, _, _ = ssd_case(case.size(4), case.size(case.largest // 2), 0, case.size(100), case.dtype)
    return call(case.spoil(offsets, SPECIAL[:5]), logits, priors, **case.detection_options())


def padded_detections(boxes, scores, max_detections):
    """With the other options at their defaults."""
    shape = len(boxes), max_detections
    found = [boxes.new_zeros(*shape, 4), boxes.new_zeros(shape), torch.full(shape, -1), torch.full(shape, -1)]
    for image in range(len(boxes)):
        for place, (row, label) in enumerate(detect(boxes[image], scores[image], 0.01, 0.45, None, shape[1], False)):
            for field, value in zip(found, (boxes[image, row], scores[image, row, label], label, row), strict=True):
                field[image, place] = value
    return *found, (found[2] >= 0).sum(1)


def ssd_detections(offsets, logits, priors, **options):
    boxes = by_torchvision(CODER.decode_single)(offsets, priors)
    return padded_detections(boxes, logits.softmax(2)[..., 1:], **options)


SPECS = {
    "multiclass_nms": Spec(
        example=scored_boxes,
        random=random_scored_boxes,
        oracle=padded_detections,
        other_kernels=({"best_class_only": True, "max_candidates": 9, "fmt": "cxcywh", "overlap": "ios"},),
        exact=True,
        onnx=True,
        free_axes={"scores": [2]},
        bad_values=[
            ("top_k", torch.tensor(3.0), TypeError),
            ("top_k", 2**63, ValueError),
            ("top_k", -1, ValueError),
            ("max_candidates", -1, ValueError),
            ("fmt", "xywh", ValueError),
            ("overlap", "giou", ValueError),
            ("boxes", torch.ones(2, 70, 2, 4), ValueError),
            ("score_threshold", NAN, ValueError),
        ],
    ),
    "ssd_detect": Spec(
        example=lambda size: call(*ssd_case(*size)[:3], **example_options(size)),
        random=random_ssd_outputs,
        oracle=ssd_detections,
        onnx=True,
        free_axes={"logits": [2]},
        bad_values=[("max_detections", 1.5, TypeError)],
    ),
}
