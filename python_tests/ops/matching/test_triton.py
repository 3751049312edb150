"""Inputs aimed at the seams of the Triton kernels: proposals across blocks."""

import pytest
import torch

from python_tests.ops.support import (
    assert_as_reference,
    random_boxes,
    random_priors,
)

pytest.importorskip("triton")
from fastdet.ops.matching import triton as matching

pytestmark = pytest.mark.parametrize("ops", ["triton"], indirect=True)


def test_displaced_truths_search_again_across_blocks(ops):
    count = matching.TRUTHS.value + 6
    boxes = random_boxes(1, 1, largest=0.5) + torch.randn(1, count, 4) * 0.02
    assert_as_reference(ops, "match_priors", random_priors(60), boxes, torch.zeros(1, count, dtype=torch.int64))
