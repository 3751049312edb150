"""Inputs aimed at the seams of the Triton kernels: saved roles out of range."""

import pytest
import torch

from python_tests.ops.support import (
    ssd_case,
)

pytest.importorskip("triton")
from fastdet.ops.multibox import reference as reference_backend
from fastdet.ops.multibox import triton as backend

pytestmark = pytest.mark.parametrize("ops", ["triton"], indirect=True)


def test_roles_that_name_no_truth_are_unused(ops):
    inputs = ssd_case(2, 200, 4, 3)
    *_, roles, normalizer = reference_backend.multibox_loss(*inputs, 0.5, 3.0, 0.1, 0.2)
    wild = torch.tensor([4, 2**31 - 1, -3, -(2**31)], dtype=torch.int32)[torch.randint(4, roles.shape)]
    before, after = (torch.ones(()), torch.ones(()), *inputs), (roles.where(roles != -1, wild), normalizer)
    got = backend.multibox_loss_backward(*[tensor.to(ops.device) for tensor in (*before, *after)], 0.1, 0.2)
    wanted = reference_backend.multibox_loss_backward(*before, roles, normalizer, 0.1, 0.2)
    torch.testing.assert_close(got, wanted, check_device=False)
