"""What every operator promises about its answer, dtypes, strides, empty inputs and autograd."""

import doctest
import itertools
import sys

import pytest
import torch

import fastdet
from fastdet.ops.core.dispatch import OPERATORS
from python_tests.ops.examples import Example, map_floats, registered_calls
from python_tests.ops.specs import Sizes, operators
from python_tests.ops.support import assert_same

each_operator = pytest.mark.parametrize("name", operators())


def test_every_operator_has_a_spec():
    functions = {name for name, value in vars(fastdet.ops).items() if callable(value) and name.islower()}
    assert functions - {"pad_targets"} == set(operators(form_of=False))
    assert {
        operator._opname for name in operators() for operator, _ in registered_calls(Example(name))
    } == OPERATORS.keys()


@each_operator
def test_equals_its_oracle(ops, name):
    example = Example(name, ops.device)
    tensors = map_floats(torch.Tensor.double, example.tensors)
    arguments, options = example.call_with([tensor.cpu() for tensor in tensors])
    wanted = example.spec.oracle(*arguments, **options)
    wanted = [wanted] if isinstance(wanted, torch.Tensor) else list(wanted)
    torch.testing.assert_close(list(example.function(*tensors)), wanted, rtol=1e-9, atol=1e-9, check_device=False)


@each_operator
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_halves_are_computed_in_float32(ops, name, half):
    example = Example(name, ops.device)
    tensors = map_floats(lambda x: x.to(half), example.tensors)
    wanted = example.step(map_floats(torch.Tensor.float, tensors))
    with torch.autocast(ops.device, dtype=half):
        got = example.step(tensors)
    results = len(got) - example.spec.differentiable
    assert_same(got[:results], wanted[:results])
    torch.testing.assert_close(got[results:], [gradient.to(half) for gradient in wanted[results:]])


@each_operator
@pytest.mark.parametrize("first", [torch.float64, torch.bfloat16], ids=["float64", "bfloat16"])
def test_dtypes_mix(ops, name, first):
    example = Example(name, ops.device)
    tensors = [example.tensors[0].to(first), *example.tensors[1:]]
    promoted = map_floats(lambda x: x.to(torch.promote_types(first, torch.float32)), tensors)
    assert_same(example.function(*tensors), example.function(*promoted))


def every_other(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def reversed_axes(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def channels_first(tensor):
    """As a slice of a convolution's output."""
    if tensor.dim() < 2:
        return tensor
    axis = int(tensor.dim() > 2)
    moved = tensor.movedim(-1, axis)
    return torch.cat([moved, moved], dim=axis).contiguous().narrow(axis, 0, tensor.shape[-1]).movedim(axis, -1)


def some_columns(tensor):
    return torch.cat([tensor[..., :1], tensor], dim=-1)[..., 1:]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def lazily_negated(tensor):
    return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor


@each_operator
def test_any_layout_gives_one_answer_and_is_left_unchanged(ops, name):
    example = Example(name, ops.device)
    wanted = example.step([tensor.clone() for tensor in example.tensors])
    for layout in (every_other, reversed_axes, channels_first, some_columns, misaligned, lazily_negated):
        laid_out = [layout(tensor) for tensor in example.tensors]
        assert_same(example.step(laid_out), wanted)
        assert_same(laid_out, example.tensors)


@each_operator
def test_an_expanded_axis_gives_the_answer_of_its_copy(ops, name):
    example = Example(name, ops.device)
    tensors = [
        tensor[:1].expand_as(tensor) if tensor.shape[0] == Sizes().batch else tensor for tensor in example.tensors
    ]
    assert_same(example.step(tensors), example.step([tensor.contiguous() for tensor in tensors]))


@each_operator
def test_inference_mode(ops, name):
    example = Example(name, ops.device)
    with torch.inference_mode():
        got = example.function(*[tensor.clone() for tensor in example.tensors])
    assert_same(got, example.function(*example.tensors))


@each_operator
def test_every_size_may_be_zero(ops, name):
    for sizes in itertools.product([0, 2], repeat=4):
        print(sizes)
        example = Example(name, ops.device, Sizes(*sizes))
        with fastdet.use_backend("reference"):
            wanted = Example(name, call=example.call).step()
        torch.testing.assert_close(example.step(), wanted, atol=1e-4, rtol=1e-5, equal_nan=True, check_device=False)


@pytest.mark.parametrize("name", operators(refuses_gradient=True))
def test_asking_for_a_gradient_that_is_not_offered_raises(ops, name):
    example = Example(name, ops.device)
    for place, tensor in enumerate(example.tensors):
        tensors = [*example.tensors[:place], tensor.clone().requires_grad_(), *example.tensors[place + 1 :]]
        with pytest.raises(NotImplementedError, match="has no gradient"):
            example.function(*tensors)[0].sum().backward()


@pytest.mark.parametrize("name", operators(refuses_gradient=False))
def test_constants_take_no_gradient(ops, name):
    example = Example(name, ops.device)
    count = example.spec.differentiable
    tensors = [*example.tensors[:count], *map_floats(torch.Tensor.requires_grad_, example.tensors[count:])]
    assert not any(result.requires_grad for result in example.function(*tensors))


@pytest.mark.parametrize("name", operators(differentiable=True, twice_differentiable=False))
def test_a_second_derivative_of_a_fused_loss_raises(ops, name):
    example = Example(name, ops.device)
    first, *others = example.tensors
    loss = sum(term.sum() for term in example.function(first.requires_grad_(), *others))
    (gradient,) = torch.autograd.grad(loss, first, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


def test_the_examples_in_the_docstrings():
    modules = [
        module for name, module in sys.modules.items() if name.startswith("fastdet.ops.") and "triton" not in name
    ]
    results = [doctest.testmod(module, extraglobs={"torch": torch}) for module in modules]
    assert sum(result.attempted for result in results) >= len(operators())
    assert sum(result.failed for result in results) == 0
