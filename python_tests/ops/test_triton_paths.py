"""Inputs aimed at the seams of the Triton kernels: their tranches, tie-breaks and shortcuts."""

import pytest
import torch

from python_tests.ops.support import (
    BackendOps,
    assert_as_reference,
    clustered_boxes,
    disjoint_boxes,
    random_boxes,
    random_priors,
    ssd_case,
)

pytest.importorskip("triton")
from fastdet.ops.core.triton import launch, ranking
from fastdet.ops.detection import triton as detection
from fastdet.ops.matching import triton as matching
from fastdet.ops.multibox import reference as reference_backend
from fastdet.ops.multibox import triton as backend
from fastdet.ops.suppression.triton import MOST_COUNTED, TRANCHE

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@pytest.fixture(params=["triton"])
def ops(request):
    torch.manual_seed(0)
    return BackendOps(request.param, "cpu" if launch.INTERPRETED else "cuda")


@each_dtype
@pytest.mark.parametrize(("scale", "threshold"), [(1, 0.3), (1, 0.0), (1e-21, 0.3), (1.5e18, 0.3)])
def test_rounding_decides_between_tranches_as_within_one(ops, dtype, scale, threshold):
    """Each late box has an IoU within a few units in the last place of the threshold with one kept box."""
    count = 60
    early = disjoint_boxes(count).to(dtype) * 10
    early = early - early[:, :1] * torch.tensor([1, -1, 1, -1], dtype=dtype)
    late = early.clone()
    late[:, 2] = 10 * threshold * (1 + torch.arange(-count // 2, count // 2, dtype=dtype) * torch.finfo(dtype).eps / 4)
    late[:, 0] = 0 if threshold else -5
    filler = early[:1].expand(TRANCHE.value - count, 4)
    boxes = torch.cat([early, filler, late]) * scale
    assert_as_reference(ops, "nms", boxes, -torch.arange(len(boxes), dtype=dtype), threshold)


def odd_boxes(dtype):
    """Every finite box whose sides are ordinary, empty, inverted, tiny, vast or past overflow."""
    most = torch.finfo(dtype).max
    sides = [(0, 1), (0.25, 1), (5, 6), (1, 1), (1, 0), (1, -9), (0, 1e-30), (0, 1e30), (-most, most), (most, -most)]
    return torch.tensor([[x[0], y[0], x[1], y[1]] for x in sides for y in sides], dtype=dtype)


@each_dtype
def test_the_shortcut_without_division_holds_against_odd_boxes(ops, dtype):
    """Only ordinary boxes come late: an odd one there would call for the exact IoU and hide the shortcut."""
    odd = odd_boxes(dtype)
    padding = odd[:1].expand(TRANCHE.value - len(odd), 4)
    boxes = torch.cat([odd, padding, random_boxes(200, largest=0.9, dtype=dtype)])
    assert_as_reference(ops, "nms", boxes, -torch.arange(len(boxes), dtype=dtype), 0.45)


@pytest.mark.parametrize("odd", [(0, 1, 1, -9), (0, 3e38, 1, -3e38), (-3e38, 1, 3e38, 1), (1, 1, -9, -9)])
def test_an_odd_kept_box_neither_suppresses_nor_shields(ops, odd):
    """Half of the late boxes repeat a kept one."""
    chunk = detection.CHUNK.value
    ordinary = disjoint_boxes(chunk + chunk // 2)
    boxes = torch.cat([ordinary[:chunk], torch.tensor([odd]).expand(chunk, 4), ordinary[chunk // 2 :]])
    assert_as_reference(ops, "multiclass_nms", boxes[None], torch.linspace(1, 0.5, len(boxes))[None, :, None])


@each_dtype
@pytest.mark.parametrize("class_agnostic", [False, True])
def test_sweeping_a_heap_spares_what_survives(ops, dtype, class_agnostic):
    """Two heaps, one ranked below the other, hide scattered boxes and boxes that are not finite."""
    rows = ranking.SCAN.value + 100
    scores = torch.rand(1, rows, 2, dtype=dtype)
    boxes = torch.tensor([[0, 0, 1, 1], [2, 2, 3, 3]], dtype=dtype).repeat(rows // 2, 1)
    scores[0, 1::2] *= 0.5
    others = torch.randperm(rows)[:40]
    boxes[others] = odd_boxes(dtype)[torch.randperm(100)[:40]]
    boxes[others[:10], 0] = torch.nan
    scores[0, others] *= 0.6
    assert_as_reference(ops, "multiclass_nms", boxes[None], scores, class_agnostic=class_agnostic)


def test_the_library_sort_orders_as_the_counting_sort_does(ops):
    count = MOST_COUNTED + 1
    scores = torch.tensor([0.0, -0.0, torch.nan, 1.0, -torch.inf, torch.inf])[torch.randint(6, (count,))]
    assert_as_reference(ops, "batched_nms", clustered_boxes(count, 30), scores, torch.randint(2, (count,)), 0.3)


@pytest.mark.parametrize("levels", [1, 3, 10**6])
@pytest.mark.parametrize(("top_k", "class_agnostic"), [(None, False), (None, True), (300, False)])
def test_detection_goes_on_through_later_tranches(ops, levels, top_k, class_agnostic):
    rows = ranking.SCAN.value // 3 + 20
    assert 3 * rows > 3 * detection.FIRST_TRANCHE.value
    scores = (1 + torch.randint(levels, (1, rows, 3))) / levels
    options = {"top_k": top_k, "class_agnostic": class_agnostic, "iou_threshold": 0.2}
    assert_as_reference(ops, "multiclass_nms", clustered_boxes(rows, 25)[None], scores, **options)


@each_dtype
def test_mining_separates_neighbouring_floats_and_ties_across_blocks(ops, dtype):
    count = 2 * ranking.SCAN.value + 7
    steps = torch.randint(3, (2, count)).to(dtype)
    loss = torch.stack([1 + steps[0] * torch.finfo(dtype).eps, (steps[1] - 1) * torch.finfo(dtype).tiny / 4])
    assert_as_reference(ops, "mine_hard_negatives", loss, torch.rand(2, count) < 0.15, 3)


def test_displaced_truths_search_again_across_blocks(ops):
    count = matching.TRUTHS.value + 6
    boxes = random_boxes(1, 1, largest=0.5) + torch.randn(1, count, 4) * 0.02
    assert_as_reference(ops, "match_priors", random_priors(60), boxes, torch.zeros(1, count, dtype=torch.int64))


def test_roles_that_name_no_truth_are_unused(ops):
    inputs = ssd_case(2, 200, 4, 3)
    *_, roles, normalizer = reference_backend.multibox_loss(*inputs, 0.5, 3.0, 0.1, 0.2)
    wild = torch.tensor([4, 2**31 - 1, -3, -(2**31)], dtype=torch.int32)[torch.randint(4, roles.shape)]
    before, after = (torch.ones(()), torch.ones(()), *inputs), (roles.where(roles != -1, wild), normalizer)
    got = backend.multibox_loss_backward(*[tensor.to(ops.device) for tensor in (*before, *after)], 0.1, 0.2)
    wanted = reference_backend.multibox_loss_backward(*before, roles, normalizer, 0.1, 0.2)
    torch.testing.assert_close(got, wanted, check_device=False)
