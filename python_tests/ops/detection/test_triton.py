"""Inputs aimed at the seams of the Triton kernels: their chunks, sweeps and shortcuts."""

import pytest
import torch

from python_tests.ops.support import (
    assert_as_reference,
    clustered_boxes,
    disjoint_boxes,
    odd_boxes,
)

pytest.importorskip("triton")
from fastdet.ops.core.triton import ranking
from fastdet.ops.detection import triton as detection

pytestmark = pytest.mark.parametrize("ops", ["triton"], indirect=True)


@pytest.mark.parametrize("odd", [(0, 1, 1, -9), (0, 3e38, 1, -3e38), (-3e38, 1, 3e38, 1), (1, 1, -9, -9)])
def test_an_odd_kept_box_neither_suppresses_nor_shields(ops, odd):
    """Half of the late boxes repeat a kept one."""
    tile = detection.TILE.value
    ordinary = disjoint_boxes(tile + tile // 2)
    boxes = torch.cat([ordinary[:tile], torch.tensor([odd]).expand(tile, 4), ordinary[tile // 2 :]])
    assert_as_reference(ops, "multiclass_nms", boxes[None], torch.linspace(1, 0.5, len(boxes))[None, :, None])


@pytest.mark.parametrize("class_agnostic", [False, True])
def test_sweeping_a_cluster_spares_what_survives(ops, dtype, class_agnostic):
    """Two clusters, one ranked below the other, hide scattered boxes and boxes that are not finite."""
    rows = ranking.SCAN.value + 100
    scores = torch.rand(1, rows, 2, dtype=dtype)
    boxes = torch.tensor([[0, 0, 1, 1], [2, 2, 3, 3]], dtype=dtype).repeat(rows // 2, 1)
    scores[0, 1::2] *= 0.5
    others = torch.randperm(rows)[:40]
    boxes[others] = odd_boxes(dtype)[torch.randperm(100)[:40]]
    boxes[others[:10], 0] = torch.nan
    scores[0, others] *= 0.6
    assert_as_reference(ops, "multiclass_nms", boxes[None], scores, class_agnostic=class_agnostic)


@pytest.mark.parametrize("levels", [1, 3, 10**6])
@pytest.mark.parametrize(("top_k", "class_agnostic"), [(None, False), (None, True), (300, False)])
def test_detection_goes_on_through_later_chunks(ops, levels, top_k, class_agnostic):
    rows = ranking.SCAN.value // 3 + 20
    assert 3 * rows > 3 * detection.FIRST_CHUNK.value
    scores = (1 + torch.randint(levels, (1, rows, 3))) / levels
    options = {"top_k": top_k, "class_agnostic": class_agnostic, "iou_threshold": 0.2}
    assert_as_reference(ops, "multiclass_nms", clustered_boxes(rows, 25)[None], scores, **options)
