import math

import pytest
import torch

import fastdet
from python_tests.ops.multibox.spec import torchvision_loss
from python_tests.ops.support import INF, NAN, assert_same, random_boxes, ssd_case, to_priors, with_gradients


def test_hand_computed(ops):
    corners = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10]])
    offsets = torch.tensor([[[0.5, -3, 0, 0], [0, 0, 0, 0], [NAN] * 4, [9] * 4]])
    logits = torch.tensor([[[200.0, 0], [0, 0], [0, math.log(3)], [5, -INF]]])
    inputs = to_priors(corners), corners[None, :2], torch.tensor([[0, 0]])
    terms, gradients = with_gradients(ops.multibox_loss, (offsets, logits), *inputs, ratio=0.5)
    assert terms == pytest.approx([(0.125 + 2.5) / 2, (200 + math.log(2) + math.log(4)) / 2])
    torch.testing.assert_close(gradients[0][0], torch.tensor([[0.5, -1, 0, 0]] + [[0.0] * 4] * 3) * 1.5 / 2)
    torch.testing.assert_close(gradients[1][0], torch.tensor([[1, -1], [0.5, -0.5], [-0.75, 0.75], [0, 0]]) * 2.5 / 2)


@pytest.mark.parametrize(("count", "when_slow", "classes"), [(8732, 1100, 20), (999, 150, 1), (300, 70, 1203)])
def test_agrees_with_torchvision(ops, dtype, count, when_slow, classes):
    offsets, logits, *inputs = ssd_case(3, ops.size(count, when_slow), 9, classes, dtype)
    tolerance = 2e-5 if dtype == torch.float32 else 1e-11
    got, wanted = (with_gradients(loss, (offsets, logits), *inputs) for loss in (ops.multibox_loss, torchvision_loss))
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance / 10)


def test_gradcheck(ops):
    offsets, logits, *inputs = ssd_case(2, 30, 3, 2, torch.float64)
    outputs = offsets.requires_grad_(), logits.requires_grad_()
    assert torch.autograd.gradcheck(lambda *outputs: ops.multibox_loss(*outputs, *inputs), outputs, fast_mode=True)


def test_an_image_without_objects_still_teaches(ops):
    offsets, logits, priors, boxes, labels = ssd_case(2, 50, 4, 3)
    labels[1] = -1
    _, (_, gradient) = with_gradients(ops.multibox_loss, (offsets, logits), priors, boxes, labels)
    hardest = logits[1].softmax(1)[:, 0].topk(3, largest=False).indices
    assert gradient[1].any(1).nonzero().flatten().tolist() == sorted(hardest.tolist())


@pytest.mark.parametrize("truth", [[5, 5, 5, 15], [15, 5, 5, 15], [4, 4, NAN, 16]])
def test_a_degenerate_truth_is_as_if_absent(ops, truth):
    offsets, logits, priors, _, _ = ssd_case(1, 50, 0, 3)
    boxes, labels = torch.cat([torch.tensor([[truth]]) / 20, random_boxes(1, 2)], dim=1), torch.tensor([[1, 0, 2]])
    got = with_gradients(ops.multibox_loss, (offsets, logits), priors, boxes, labels)
    assert all(term.isfinite() for term in got[0])
    assert_same(got, with_gradients(ops.multibox_loss, (offsets, logits), priors, boxes[:, 1:], labels[:, 1:]))


@pytest.mark.parametrize("value", [NAN, INF])
def test_a_diverged_negative_shows_in_the_loss(ops, value):
    offsets, logits, priors, boxes, labels = ssd_case(1, 500, 0, 3)
    logits[0, 321, 2] = value
    assert not ops.multibox_loss(offsets, logits, priors, boxes, labels).confidence.isfinite()


@pytest.mark.parametrize("label", [3, 2**40, -2])
def test_a_bad_label_turns_the_kernels_result_nan(ops, label):
    inputs = [tensor.to(ops.device) for tensor in ssd_case(2, 50, 4, 3)]
    inputs[4][1, 2] = label
    logits = inputs[1].requires_grad_()
    localization, confidence, *_ = torch.ops.fastdet.multibox_loss(*inputs, 0.5, 3.0, 0.1, 0.2)
    assert localization.isnan()
    assert confidence.isnan()
    assert torch.autograd.grad(confidence, logits)[0].isnan().any()


def test_repeats_bit_for_bit(ops):
    offsets, logits, *inputs = ssd_case(ops.size(16, 3), ops.size(8732, 600), 12, 5)
    assert_same(*(with_gradients(ops.multibox_loss, (offsets, logits), *inputs) for _ in range(2)))


def test_one_term_alone_has_a_gradient():
    offsets, logits, *inputs = ssd_case(2, 50, 4, 3)
    fastdet.ops.multibox_loss(offsets.requires_grad_(), logits.requires_grad_(), *inputs).localization.backward()
    assert offsets.grad.any()
    assert not logits.grad.any()
