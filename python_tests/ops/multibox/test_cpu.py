"""The CPU kernels' shortcuts, on inputs that are large or awkward enough to take them."""

import pytest
import torch

from python_tests.ops.cpu import assert_always, cpu, on_every_instruction_set
from python_tests.ops.support import (
    reference,
    ssd_case,
    with_gradients,
)


@pytest.mark.parametrize(("lead", "spread"), [(0, 0.02), (0, 3), (9, 0.3), (-40, 0.1)])
def test_the_rough_loss_never_changes_which_negatives_are_mined(lead, spread):
    offsets, logits, *others = ssd_case(2, 2000, 8, 20, torch.float64)
    logits *= spread
    logits[..., 0] += lead
    wanted = with_gradients(reference.multibox_loss, (offsets, logits), *others)
    for got in on_every_instruction_set(lambda: with_gradients(cpu.multibox_loss, (offsets, logits), *others)):
        assert torch.equal(got[1][1] != 0, wanted[1][1] != 0)
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e8])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_half_gradients_are_rounded_as_torch_rounds(half, scale):
    offsets, logits, *others = ssd_case(2, 500, 20, 20)

    def gradient(dtype):
        leaf = logits.to(half).to(dtype).requires_grad_()
        return torch.autograd.grad(scale * cpu.multibox_loss(offsets.to(dtype), leaf, *others).confidence, leaf)[0]

    assert_always(lambda: gradient(half), gradient(torch.float32).to(half))
