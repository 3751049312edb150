import inspect

import numpy as np
import pytest
import torch

import fastdet
from fastdet.ops.core.checks import MAX_SIZE
from python_tests.ops.examples import Example
from python_tests.ops.specs import all_specs, operators
from python_tests.ops.support import assert_same

SPOILERS = {
    "not a tensor": (lambda tensor: tensor.tolist(), TypeError),
    "a number": (lambda tensor: 0.5, TypeError),
    "wrong dtype": (lambda tensor: tensor.long() if tensor.is_floating_point() else tensor.float(), TypeError),
    "complex": (lambda tensor: tensor.to(torch.complex64), TypeError),
    "extra axis": (lambda tensor: tensor[..., None], ValueError),
    "no axes": (lambda tensor: tensor.flatten()[0], ValueError),
}


def named_arguments(name):
    example = Example(name)
    arguments, options = example.call
    return example.operator, inspect.signature(example.operator).bind(*arguments, **options).arguments


@pytest.mark.parametrize("name", operators())
@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_tensor_is_named(name, fault):
    operator, arguments = named_arguments(name)
    spoil, error = SPOILERS[fault]
    for argument, value in arguments.items():
        if isinstance(value, torch.Tensor) and not (fault == "wrong dtype" and argument in all_specs()[name].integers):
            blamed = all_specs()[name].any_shape.get(argument, argument) if error is ValueError else argument
            with pytest.raises(error, match=f"^{blamed} must .*, got "):
                operator(**arguments | {argument: spoil(value)})


@pytest.mark.parametrize("name", operators())
def test_mixed_devices(name):
    example = Example(name)
    for place in range(1, len(example.tensors)):
        tensors = [tensor.to("meta") if own == place else tensor for own, tensor in enumerate(example.tensors)]
        with pytest.raises(ValueError, match=r"must be on (cpu|meta) with the other arguments"):
            example.function(*tensors)


@pytest.mark.parametrize(
    ("name", "argument", "value", "error"),
    [(name, *bad_value) for name, spec in all_specs().items() for bad_value in spec.bad_values],
)
def test_a_bad_value_is_named(name, argument, value, error):
    operator, arguments = named_arguments(name)
    with pytest.raises(error, match=f"^{argument} must .*, got "):
        operator(**arguments | {argument: value})


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_settings_may_come_from_numpy_or_torch(wrap):
    tensors = Example("ssd_detect").tensors
    settings = {"variances": (0.125, 0.25), "iou_threshold": 0.25, "top_k": 3, "max_detections": 7}
    got = fastdet.ops.ssd_detect(*tensors, **{name: wrap(value) for name, value in settings.items()})
    assert_same(got, fastdet.ops.ssd_detect(*tensors, **settings))


def test_leading_dimensions_must_broadcast():
    with pytest.raises(ValueError, match=r"boxes2's shape \[3, 1, 4\] must broadcast with boxes1's \[2, 1, 4\]"):
        fastdet.ops.box_iou(torch.ones(2, 1, 4), torch.ones(3, 1, 4))


def test_every_backend_has_the_same_limits(ops):
    def huge(*shape):
        return torch.zeros((), device=ops.device).expand(shape)

    with pytest.raises(ValueError, match=r"^scores must have at most 2,146,435,072 scores in an image"):
        fastdet.ops.multiclass_nms(huge(1, 2**20, 4), huge(1, 2**20, 2**11))
    with pytest.raises(ValueError, match=r"^boxes must have at most 2,146,435,072 elements along a dimension"):
        fastdet.ops.nms(huge(MAX_SIZE + 1, 4), huge(MAX_SIZE + 1), 0.5)
    with pytest.raises(ValueError, match=r"^loss must have at most"):
        fastdet.ops.mine_hard_negatives(huge(0, MAX_SIZE + 1), huge(0, MAX_SIZE + 1).bool())


def test_running_out_of_memory_raises_the_error_that_programs_catch(ops):
    boxes = torch.zeros(4, device=ops.device).expand(2**23, 4)  # their matrix exceeds the address space
    with pytest.raises(torch.OutOfMemoryError):
        fastdet.ops.box_iou(boxes, boxes)
