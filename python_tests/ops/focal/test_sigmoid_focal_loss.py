import math
from functools import partial

import pytest
import torch
import torchvision
from safetensors.torch import load_file

from python_tests.ops.support import NAN, assert_same


def step(module, logits, targets, *settings):
    """The loss, and the gradients of a sum that weights its elements differently."""
    leaves = logits.detach().requires_grad_(), targets.detach().requires_grad_()
    loss = module.sigmoid_focal_loss(*leaves, *settings)
    weights = torch.linspace(1, 2, loss.numel(), dtype=loss.dtype).view(loss.shape)
    return loss.detach(), *torch.autograd.grad(loss, leaves, weights)


def test_hand_computed(ops, dtype):
    logits, targets = torch.full((3,), math.log(3), dtype=dtype), torch.tensor([1, 0, 0.5], dtype=dtype)
    right, wrong = math.log(4 / 3), math.log(4)
    wanted = torch.tensor([right / 16 / 4, wrong * 9 / 16 * 3 / 4, (right + wrong) / 2 / 4 / 2], dtype=dtype)
    torch.testing.assert_close(ops.sigmoid_focal_loss(logits, targets), wanted)


@pytest.mark.parametrize("settings", [(0.25, 2, "none"), (-1, 0, "mean"), (0.9, 0.5, "sum"), (0, 3, "none")], ids=str)
def test_equals_torchvision_for_hard_and_soft_targets(ops, settings):
    logits, targets = 3 * torch.randn(3, 701, dtype=torch.float64), torch.rand(3, 701, dtype=torch.float64)
    targets[0] = targets[0].round()
    torch.testing.assert_close(step(ops, logits, targets, *settings), step(torchvision.ops, logits, targets, *settings))


def test_a_trained_networks_logits(ops, real_data):
    logits = load_file(real_data / "ssd_heads.safetensors")["logits"][0, :: ops.size(1, 20)].float()
    targets = logits.roll(1, 0).softmax(-1).round()
    torch.testing.assert_close(step(ops, logits, targets), step(torchvision.ops, logits, targets))


@pytest.mark.parametrize("gamma", [0, 0.1, 1, 2, 50])
def test_saturated_logits(ops, dtype, gamma):
    logits, targets = torch.tensor([[1e4, -1e4, 1e4, -1e4], [1, 0, 0, 1]], dtype=dtype)
    loss, by_logits, by_targets = step(ops, logits, targets, -1, gamma)
    torch.testing.assert_close(loss, torch.tensor([0, 0, 1e4, 1e4], dtype=dtype))
    torch.testing.assert_close(by_logits, torch.tensor([0, 0, 5 / 3, -2], dtype=dtype))
    assert by_targets.isfinite().all()
    logits = torch.linspace(-800, 800, 401, dtype=dtype).expand(3, -1)
    targets = torch.tensor([[0], [1e-30], [1]], dtype=dtype).expand_as(logits)
    assert all(values.isfinite().all() for values in step(ops, logits, targets, 0.25, gamma))


@pytest.mark.parametrize("gamma", [0, 2])
def test_a_diverged_network_gives_nan(ops, gamma):
    assert all(values.isnan().all() for values in step(ops, torch.tensor([NAN]), torch.zeros(1), 0.25, gamma))


@pytest.mark.parametrize("gamma", [2, 1.5])
def test_gradcheck(ops, gamma):
    leaves = [make(9, dtype=torch.float64, requires_grad=True) for make in (torch.randn, torch.rand)]
    assert torch.autograd.gradcheck(partial(ops.sigmoid_focal_loss, gamma=gamma), leaves, fast_mode=True)


@pytest.mark.parametrize("shape", [(), (0,), (2051,), (37, 61), (2, 3, 5, 67)], ids=str)
def test_any_rank_and_layout_with_float32_targets_beside_half_logits(ops, shape):
    axes = list(range(len(shape)))[::-1]
    logits, targets = torch.randn(*shape[::-1], 2).bfloat16()[..., 0].permute(axes), torch.rand(shape)
    for reduction in ("none", "sum"):
        loss, by_logits, by_targets = step(ops, logits.float().contiguous(), targets, 0.25, 2, reduction)
        got = step(ops, logits, targets, 0.25, 2, reduction)
        assert_same(got[::2], (loss, by_targets))
        torch.testing.assert_close(got[1], by_logits.bfloat16())


@pytest.mark.parametrize("ops", ["cpu-avx2", "cuda"], indirect=True)
def test_a_long_sum_keeps_its_precision(ops):
    logits = torch.zeros((), device=ops.device).expand(2**24 + 5)
    torch.testing.assert_close(ops.sigmoid_focal_loss(logits, logits, -1, 0, "mean"), torch.tensor(math.log(2)))
