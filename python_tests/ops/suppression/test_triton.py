"""Inputs aimed at the seams of the Triton kernels: their chunks, sorts and shortcuts."""

import pytest
import torch

from python_tests.ops.support import (
    assert_as_reference,
    clustered_boxes,
    disjoint_boxes,
    odd_boxes,
    random_boxes,
)

pytest.importorskip("triton")
from fastdet.ops.suppression.triton import CHUNK, MOST_COUNTED

pytestmark = pytest.mark.parametrize("ops", ["triton"], indirect=True)


@pytest.mark.parametrize(("scale", "threshold"), [(1, 0.3), (1, 0.0), (1e-21, 0.3), (1.5e18, 0.3)])
def test_rounding_decides_between_chunks_as_within_one(ops, dtype, scale, threshold):
    """Each late box has an IoU within a few units in the last place of the threshold with one kept box."""
    count = 60
    early = disjoint_boxes(count).to(dtype) * 10
    early = early - early[:, :1] * torch.tensor([1, -1, 1, -1], dtype=dtype)
    late = early.clone()
    late[:, 2] = 10 * threshold * (1 + torch.arange(-count // 2, count // 2, dtype=dtype) * torch.finfo(dtype).eps / 4)
    late[:, 0] = 0 if threshold else -5
    filler = early[:1].expand(CHUNK.value - count, 4)
    boxes = torch.cat([early, filler, late]) * scale
    assert_as_reference(ops, "nms", boxes, -torch.arange(len(boxes), dtype=dtype), threshold)


def test_the_shortcut_without_division_holds_against_odd_boxes(ops, dtype):
    """Only ordinary boxes come late: an odd one there would call for the exact IoU and hide the shortcut."""
    odd = odd_boxes(dtype)
    padding = odd[:1].expand(CHUNK.value - len(odd), 4)
    boxes = torch.cat([odd, padding, random_boxes(200, largest=0.9, dtype=dtype)])
    assert_as_reference(ops, "nms", boxes, -torch.arange(len(boxes), dtype=dtype), 0.45)


def test_the_library_sort_orders_as_the_counting_sort_does(ops):
    count = MOST_COUNTED + 1
    scores = torch.tensor([0.0, -0.0, torch.nan, 1.0, -torch.inf, torch.inf])[torch.randint(6, (count,))]
    assert_as_reference(ops, "batched_nms", clustered_boxes(count, 30), scores, torch.randint(2, (count,)), 0.3)
