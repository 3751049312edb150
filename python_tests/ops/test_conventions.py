"""What every operator promises about dtypes, strides, empty inputs and autograd."""

import doctest
import importlib
import itertools
import pkgutil

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fastdet
from python_tests.ops.support import (
    OPERATORS,
    assert_same,
    example_calls,
    example_step,
    random_boxes,
    random_priors,
    random_truths,
    reference,
    ssd_case,
    with_gradients,
)


def map_floats(function, arguments):
    return tree_map_only(torch.Tensor, lambda x: function(x) if x.is_floating_point() else x, arguments)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_halves_are_computed_in_float32(ops, name, half):
    arguments, step = example_step(name, ops.device)
    arguments = map_floats(lambda x: x.to(half), arguments)
    wanted = step(*map_floats(torch.Tensor.float, arguments))
    with torch.autocast(ops.device, dtype=half):
        got = step(*arguments)
    results = len(got) - example_calls()[name][1]
    assert_same(got[:results], wanted[:results])
    torch.testing.assert_close(got[results:], [gradient.to(half) for gradient in wanted[results:]])


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("first", [torch.float64, torch.bfloat16], ids=["float64", "bfloat16"])
def test_dtypes_mix(ops, name, first):
    arguments, _ = example_calls()[name]
    arguments = arguments[0].to(first), *arguments[1:]
    promoted = map_floats(lambda x: x.to(torch.promote_types(first, torch.float32)), arguments)
    assert_same(getattr(ops, name)(*arguments), getattr(ops, name)(*promoted))


def every_other(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def reversed_axes(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


@pytest.mark.parametrize("name", OPERATORS)
def test_any_layout_gives_one_answer_and_is_left_unchanged(ops, name):
    arguments, step = example_step(name, ops.device)
    wanted = step(*tree_map_only(torch.Tensor, torch.Tensor.clone, arguments))
    for layout in (every_other, reversed_axes, misaligned):
        laid_out = tree_map_only(torch.Tensor, layout, arguments)
        assert_same(step(*laid_out), wanted)
        assert_same(laid_out, arguments)


@pytest.mark.parametrize("name", OPERATORS)
def test_inference_mode(ops, name):
    arguments, _ = example_calls()[name]
    with torch.inference_mode():
        got = getattr(ops, name)(*tree_map_only(torch.Tensor, torch.Tensor.clone, arguments))
    assert_same(got, getattr(ops, name)(*arguments))


@pytest.mark.parametrize("sizes", [sizes for sizes in itertools.product([0, 2], repeat=4) if 0 in sizes], ids=str)
def test_every_size_may_be_zero(ops, sizes):
    batch, rows, truths, classes = sizes
    offsets, logits = torch.randn(batch, rows, 4), torch.randn(batch, rows, classes + 1)
    priors, (boxes, labels) = random_priors(rows), random_truths(batch, truths, 2)
    labels = labels.clamp(max=classes - 1)
    dense_boxes, grid = random_boxes(batch, rows), torch.rand(batch, rows, rows, classes + 10)

    def results(backend):
        targets = backend.yolo_targets(boxes, labels, classes, rows)
        return [
            backend.box_iou(dense_boxes, boxes),
            backend.encode_boxes(dense_boxes, priors),
            backend.decode_boxes(offsets, priors),
            backend.nms(priors, priors[:, 0], 0.5),
            backend.batched_nms(priors, priors[:, 0], torch.arange(rows), 0.5),
            backend.match_priors(priors, boxes, labels),
            backend.mine_hard_negatives(logits[..., 0], logits[..., 0] > 0),
            with_gradients(backend.multibox_loss, (offsets, logits), priors, boxes, labels),
            backend.multiclass_nms(dense_boxes, logits[..., 1:], max_detections=truths),
            backend.ssd_detect(offsets, logits, priors, max_detections=truths),
            targets,
            with_gradients(backend.yolo_loss, [grid], targets, classes),
            backend.yolo_detect(grid, classes, max_detections=truths),
        ]

    torch.testing.assert_close(results(ops), results(reference), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", ["multibox_loss", "yolo_loss"])
def test_a_second_derivative_of_a_fused_loss_raises(ops, name):
    (first, *others), _ = example_calls()[name]
    loss = sum(getattr(ops, name)(first.requires_grad_(), *others))
    (gradient,) = torch.autograd.grad(loss, first, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


def test_forward_mode_raises_instead_of_giving_zero():
    offsets, _, priors, _, _ = ssd_case(1, 5, 0, 1)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        fastdet.ops.decode_boxes(torch.autograd.forward_ad.make_dual(offsets, torch.ones_like(offsets)), priors)


def test_the_examples_in_the_docstrings():
    modules = [importlib.import_module(f"fastdet.ops.{m.name}") for m in pkgutil.iter_modules(fastdet.ops.__path__)]
    results = [doctest.testmod(module, extraglobs={"torch": torch}) for module in modules]
    assert sum(result.attempted for result in results) >= len(OPERATORS)
    assert sum(result.failed for result in results) == 0
