"""The forms of `multiclass_nms` for today's detectors."""

import pytest
import torch
import torchvision

from examples.nms_for_any_detector import postprocess
from python_tests.ops.detection.test_detection import pairs
from python_tests.ops.support import (
    INF,
    NAN,
    assert_as_reference,
    assert_same,
    clustered_boxes,
    disjoint_boxes,
    random_boxes,
)


def test_best_class_only_by_hand(ops):
    scores = torch.tensor([[[0.5, 0.75, 0.75], [NAN, 0.25, 0.125], [NAN, NAN, NAN], [0, 0.001, -INF]]])
    assert pairs(ops.multiclass_nms(disjoint_boxes(4)[None], scores, best_class_only=True)) == [(0, 1), (1, 1)]


def test_the_cut_over_an_image_by_hand(ops):
    """Suppressed and broken boxes use up places, as do those that `top_k` then removes."""
    boxes = torch.tensor([[[0, 0, 9, 9], [0, 0, 9, 8], [0, 0, NAN, 9], [20, 20, 30, 30]]])
    scores = torch.tensor([[[0.9, 0], [0.8, 0], [0.7, 0], [0.6, 0.6]]])
    wanted = {0: [], 3: [(0, 0)], 4: [(0, 0), (3, 0)], 2**40: [(0, 0), (3, 0), (3, 1)]}
    assert {most: pairs(ops.multiclass_nms(boxes, scores, max_candidates=most)) for most in wanted} == wanted
    assert pairs(ops.multiclass_nms(boxes, scores, max_candidates=4, top_k=1)) == [(0, 0)]


def test_a_box_for_each_class_in_centre_format_by_hand(ops):
    boxes = torch.tensor([[[[5.0, 5, 10, 10], [5, 5, 10, 10]], [[5, 5, 10, 8], [25, 25, 10, 8]]]])
    found = ops.multiclass_nms(boxes, torch.tensor([[[0.9, 0.8], [0.7, 0.6]]]), fmt="cxcywh", max_detections=3)
    assert pairs(found) == [(0, 0), (0, 1), (1, 1)]
    assert found.boxes.tolist() == [[[0, 0, 10, 10], [0, 0, 10, 10], [20, 21, 30, 29]]]


def test_overlap_against_the_smaller_box_by_hand(ops):
    """A part goes whether it scores higher or lower than the whole. Row 2 is half inside row 0."""
    boxes = torch.tensor(
        [[[0.0, 0, 10, 10], [1, 1, 3, 3], [9, 0, 11, 2], [21, 21, 22, 22], [20, 20, 40, 40], [5, 5, 5, 5]]]
    )
    scores = torch.linspace(0.9, 0.4, 6)[None, :, None]
    kept = [ops.multiclass_nms(boxes, scores, overlap="ios", iou_threshold=most).indices for most in (0.5, 0.49)]
    assert [indices[indices >= 0].tolist() for indices in kept] == [[0, 2, 3, 5], [0, 3, 5]]


def test_parts_of_every_size_go_in_a_large_image(ops):
    """Enough boxes for the CPU's grid, whose reach for an IoU would miss a small box inside a large one."""
    count = ops.size(3000, 150)
    boxes = torch.cat([random_boxes(count, largest=0.004), random_boxes(count // 30, largest=0.1)])[None]
    scores = torch.rand(1, boxes.shape[1], 1)
    assert_as_reference(ops, "multiclass_nms", boxes, scores, overlap="ios", max_detections=count)


@pytest.mark.parametrize("top_k", [None, 150])
def test_the_cut_falls_past_the_first_chunks(ops, top_k):
    """Two heaps, one of them in a class that fills at once, rank above the scattered boxes."""
    boxes = torch.cat([clustered_boxes(1200, 1), random_boxes(200, largest=0.01)])[None]
    scores = torch.stack([0.5 + torch.rand(1400) / 2, torch.rand(1400) / 2], dim=1)[None]
    scores[0, :1200, 1] = 0
    scores[0, 1200:, 0] = 0
    found = ops.multiclass_nms(boxes, scores, max_candidates=1290, top_k=top_k)
    assert 80 < (found.labels == 1).sum() <= 90
    assert_as_reference(ops, "multiclass_nms", boxes, scores, max_candidates=1290, top_k=top_k)


@pytest.mark.parametrize("classes", [1, 9, 300])
def test_best_class_in_a_half_precision_channels_first_view(ops, classes):
    raw = torch.rand(2, 4 + classes, ops.size(1100, 60)).pow(3).bfloat16()
    boxes, scores = raw[:, :4].mT, raw[:, 4:].mT
    best = scores == scores.amax(2, keepdim=True)
    corners = torchvision.ops.box_convert(boxes.float(), "cxcywh", "xyxy")
    wanted = ops.multiclass_nms(corners, scores.where(best & (best.cumsum(2) == 1), 0).contiguous())
    assert_same(ops.multiclass_nms(boxes, scores, fmt="cxcywh", best_class_only=True), wanted)


def test_a_box_for_each_class_equals_torchvision(ops):
    rows = ops.size(900, 80)
    boxes, scores = clustered_boxes(rows * 4, 20).view(rows, 4, 4), (torch.randperm(rows * 4).view(rows, 4) + 99) / 9999
    labels = torch.arange(4).repeat(rows)
    kept = torchvision.ops.boxes._batched_nms_vanilla(boxes.flatten(0, 1), scores.flatten(), labels, 0.45)[:200]
    found = ops.multiclass_nms(boxes[None], scores[None], score_threshold=0)
    assert pairs(found) == [divmod(pair, 4) for pair in kept.tolist()]


@pytest.mark.parametrize("validating", [False, True])
def test_the_example_gives_the_detections_of_ultralytics(validating):
    """On whole pixels, because Ultralytics rounds coordinates when it shifts the classes apart."""
    suppress = pytest.importorskip("ultralytics.utils.nms").non_max_suppression
    boxes = torchvision.ops.box_convert((clustered_boxes(2 * 900, 15, largest=0.3) * 640).round(), "xyxy", "cxcywh")
    scores = ((torch.randperm(2 * 900 * 80) + 1.0) / (2 * 900 * 80)) ** 9
    raw = torch.cat([boxes.view(2, 900, 4), scores.view(2, 900, 80)], dim=2).mT.contiguous()
    assert (raw[0, 4:] > 0.001).sum() > 30_000
    wanted = suppress(raw.clone(), 0.001 if validating else 0.25, 0.7, multi_label=validating, max_time_img=1e3)
    got = [
        torch.column_stack([found["boxes"], found["scores"], found["labels"]]) for found in postprocess(raw, validating)
    ]
    assert_same(got, wanted)
