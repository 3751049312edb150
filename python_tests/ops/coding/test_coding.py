import math

import pytest
import torch
from torchvision.models.detection._utils import BoxCoder

from python_tests.ops.support import NAN, random_boxes, random_priors, to_priors

PRIOR = torch.tensor([[5.0, 5, 10, 10]])


def test_hand_computed(ops):
    box, offsets = torch.tensor([[2.0, -5, 12, 15]]), torch.tensor([[0.4, 0, 0, math.log(2) / 0.25]])
    torch.testing.assert_close(ops.encode_boxes(box, PRIOR, (0.5, 0.25)), offsets)
    torch.testing.assert_close(ops.decode_boxes(offsets, PRIOR, (0.5, 0.25)), box)


def test_agrees_with_torchvision(ops, dtype):
    anchors, boxes = random_boxes(1031, dtype=dtype), random_boxes(3, 1031, dtype=dtype)
    coder = BoxCoder((10.0, 10.0, 5.0, 5.0))
    offsets = torch.stack([coder.encode_single(image, anchors) for image in boxes])
    tolerance = 1e-4 if dtype == torch.float32 else 1e-12
    torch.testing.assert_close(ops.encode_boxes(boxes, to_priors(anchors)), offsets, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(ops.decode_boxes(offsets, to_priors(anchors)), boxes, rtol=0, atol=tolerance / 10)


def test_an_empty_box_encodes_to_finite_values(ops, dtype):
    boxes = torch.tensor([[[5, 5, 5, 5]], [[9, 9, 1, 1]]], dtype=dtype, requires_grad=True)
    offsets = ops.encode_boxes(boxes, PRIOR)
    assert offsets.isfinite().all()
    assert torch.autograd.grad(offsets.sum(), boxes)[0].isfinite().all()


def test_decoding_caps_the_size_and_keeps_nan(ops):
    boxes = ops.decode_boxes(torch.tensor([[[0, 0, 1e9, -1e9]], [[0, 0, NAN, 0]]]), PRIOR)
    wanted = torch.tensor([[[-307.5, 5, 317.5, 5]], [[NAN, 0, NAN, 10]]])
    torch.testing.assert_close(boxes, wanted, equal_nan=True)


@pytest.mark.parametrize("name", ["encode_boxes", "decode_boxes"])
def test_first_and_second_derivatives(ops, name):
    values = random_boxes(2, 3, dtype=torch.float64)
    values[0, 0, 2] = 30  # past the cap of decoding
    inputs = values.requires_grad_(), random_priors(3, torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(getattr(ops, name), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(getattr(ops, name), inputs, fast_mode=True)
