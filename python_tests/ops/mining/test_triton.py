"""Inputs aimed at the seams of the Triton kernels: ties across blocks."""

import pytest
import torch

from python_tests.ops.support import (
    assert_as_reference,
)

pytest.importorskip("triton")
from fastdet.ops.core.triton import ranking

pytestmark = pytest.mark.parametrize("ops", ["triton"], indirect=True)


def test_mining_separates_neighbouring_floats_and_ties_across_blocks(ops, dtype):
    count = 2 * ranking.SCAN.value + 7
    steps = torch.randint(3, (2, count)).to(dtype)
    loss = torch.stack([1 + steps[0] * torch.finfo(dtype).eps, (steps[1] - 1) * torch.finfo(dtype).tiny / 4])
    assert_as_reference(ops, "mine_hard_negatives", loss, torch.rand(2, count) < 0.15, 3)
