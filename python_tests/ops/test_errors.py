import inspect

import numpy as np
import pytest
import torch

import fastdet
from python_tests.ops.support import NAN, OPERATORS, Subclass, assert_same, example_calls

SPOILERS = {
    "not a tensor": (lambda tensor: tensor.tolist(), TypeError),
    "wrong dtype": (lambda tensor: tensor.long() if tensor.is_floating_point() else tensor.float(), TypeError),
    "extra axis": (lambda tensor: tensor[..., None], ValueError),
    "no axes": (lambda tensor: tensor.flatten()[0], ValueError),
}


def named_arguments(name):
    operator = getattr(fastdet.ops, name)
    return operator, inspect.signature(operator).bind(*example_calls()[name][0]).arguments


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_tensor_is_named(name, fault):
    operator, arguments = named_arguments(name)
    spoil, error = SPOILERS[fault]
    for argument, value in arguments.items():
        if isinstance(value, torch.Tensor):
            with pytest.raises(error, match=f"^{argument} must .*, got "):
                operator(**arguments | {argument: spoil(value)})


@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "yolo_detect"])
def test_mixed_devices(name):
    first, second, *others = example_calls()[name][0]
    with pytest.raises(ValueError, match=r"must be on (cpu|meta) with the other arguments"):
        getattr(fastdet.ops, name)(first, second.to("meta"), *others)


@pytest.mark.parametrize(
    ("name", "argument", "value", "error"),
    [
        ("box_iou", "fmt", "yxyx", ValueError),
        ("nms", "iou_threshold", 45, ValueError),
        ("nms", "iou_threshold", NAN, ValueError),
        ("batched_nms", "iou_threshold", "0.5", TypeError),
        ("nms", "iou_threshold", torch.ones(2), TypeError),
        ("multiclass_nms", "top_k", torch.tensor(3.0), TypeError),
        ("multiclass_nms", "top_k", 2**63, ValueError),
        ("decode_boxes", "variances", torch.tensor(0.1), TypeError),
        ("decode_boxes", "variances", {0.1, 0.2}, TypeError),
        ("multibox_loss", "labels", torch.full((2, 5), 3).as_subclass(Subclass), ValueError),
        ("match_priors", "iou_threshold", -0.1, ValueError),
        ("encode_boxes", "variances", (0.1, 0), ValueError),
        ("decode_boxes", "variances", 0.1, TypeError),
        ("mine_hard_negatives", "ratio", -1, ValueError),
        ("multibox_loss", "ratio", None, TypeError),
        ("multibox_loss", "labels", torch.full((2, 5), 3), ValueError),
        ("multibox_loss", "labels", torch.full((2, 5), -100), ValueError),
        ("multibox_loss", "priors", torch.ones(71, 4), ValueError),
        ("multiclass_nms", "top_k", -1, ValueError),
        ("multiclass_nms", "score_threshold", NAN, ValueError),
        ("ssd_detect", "max_detections", 1.5, TypeError),
        ("yolo_targets", "labels", torch.full((2, 5), 3), ValueError),
        ("yolo_targets", "boxes_per_cell", 0, ValueError),
        ("yolo_loss", "coord_weight", -1, ValueError),
        ("yolo_detect", "predictions", torch.ones(2, 3, 3, 12), ValueError),
    ],
)
def test_a_bad_value_is_named(name, argument, value, error):
    operator, arguments = named_arguments(name)
    with pytest.raises(error, match=f"^{argument} must .*, got "):
        operator(**arguments | {argument: value})


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_settings_may_come_from_numpy_or_torch(wrap):
    arguments, _ = example_calls()["ssd_detect"]
    settings = {"variances": (0.125, 0.25), "iou_threshold": 0.25, "top_k": 3, "max_detections": 7}
    got = fastdet.ops.ssd_detect(*arguments, **{name: wrap(value) for name, value in settings.items()})
    assert_same(got, fastdet.ops.ssd_detect(*arguments, **settings))


def test_leading_dimensions_must_broadcast():
    with pytest.raises(ValueError, match=r"boxes2's shape \[3, 1, 4\] must broadcast with boxes1's \[2, 1, 4\]"):
        fastdet.ops.box_iou(torch.ones(2, 1, 4), torch.ones(3, 1, 4))
