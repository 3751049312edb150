import math

import pytest
import torch
import torchvision

from python_tests.ops.iou.spec import VARIANTS
from python_tests.ops.support import INF, NAN, assert_as_reference, odd_boxes, random_boxes

each_variant = pytest.mark.parametrize("name", VARIANTS)


def test_hand_computed(ops, dtype):
    square, others = torch.tensor([[0, 0, 4, 4]], dtype=dtype), torch.tensor([[2, 1, 8, 3], [0, 0, 4, 4]], dtype=dtype)
    # They share 4 of 24, inside a hull of 8 by 4, and their centres are 3 apart.
    mismatch = (2 / math.pi * (math.atan(3) - math.pi / 4)) ** 2
    distance = 1 / 6 - 9 / 80
    wanted = torch.tensor([[1 / 6 - 8 / 32, 1], [distance, 1], [distance - mismatch**2 / (5 / 6 + mismatch), 1]])
    got = [ops.generalized_box_iou(square, others), *(getattr(ops, name)(square, others, 0) for name in VARIANTS[1:])]
    torch.testing.assert_close(torch.cat(got), wanted.to(dtype))


@each_variant
@pytest.mark.parametrize("shape", [(301, 3), (5, 1027), (67, 130)])
def test_equals_torchvision_for_inverted_boxes_too(ops, dtype, name, shape):
    first, second = (random_boxes(count, dtype=dtype) for count in shape)
    first[::3] = first[::3, [2, 1, 0, 3]]
    torch.testing.assert_close(getattr(ops, name)(first, second), getattr(torchvision.ops, name)(first, second))


@pytest.mark.parametrize("name", VARIANTS[:2])
def test_tiny_and_vast_boxes_give_one_answer(ops, dtype, name):
    assert_as_reference(ops, name, odd_boxes(dtype), odd_boxes(dtype))


def test_every_aspect_ratio(ops, dtype):
    halves = torch.logspace(-8, 8, 400, dtype=dtype)[:, None] ** torch.tensor([0.5, -0.5])
    boxes = torch.cat([-halves, halves], dim=1)
    wanted = torchvision.ops.complete_box_iou(boxes[:1].double(), boxes.double()).to(dtype)
    torch.testing.assert_close(ops.complete_box_iou(boxes[:1], boxes), wanted, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", VARIANTS[1:])
def test_eps_is_torchvisions(ops, name):
    boxes = random_boxes(9)
    torch.testing.assert_close(getattr(ops, name)(boxes, boxes, 0.1), getattr(torchvision.ops, name)(boxes, boxes, 0.1))


@each_variant
def test_integer_boxes_and_no_boxes(ops, name):
    boxes = (random_boxes(9) * 999).int()
    torch.testing.assert_close(getattr(ops, name)(boxes, boxes), getattr(torchvision.ops, name)(boxes, boxes))
    assert getattr(ops, name)(boxes, torch.empty(0)).shape == (9, 0)


@each_variant
def test_empty_boxes_give_finite_values_and_gradients(ops, name):
    boxes = torch.tensor([[5.0, 5, 5, 5], [5, 0, 5, 9], [0, 5, 9, 5], [9, 9, 1, 1], [0, 0, 9, 9]], requires_grad=True)
    values = getattr(ops, name)(boxes, boxes)
    assert values.diagonal()[:3].tolist() == [0, 0, 0]
    assert values.isfinite().all()
    assert torch.autograd.grad(values.sum(), boxes)[0].isfinite().all()


@each_variant
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_box_that_is_not_finite_gives_nan(ops, name, value):
    boxes = random_boxes(5)
    boxes[:4].fill_diagonal_(value)
    assert getattr(ops, name)(boxes, boxes).isnan().flatten().tolist() == [True] * 24 + [False]
