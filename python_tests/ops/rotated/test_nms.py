import pytest
import torch

from python_tests.ops.rotated.spec import clustered, greedy, nms_oracle, rotated_boxes
from python_tests.ops.support import INF, NAN, assert_same, reference


def test_by_hand(ops, dtype):
    rows = [
        ([0, 0, 10, 1, 45], 0.9),
        ([0, 0, 10, 1, -45], 0.8),  # it has the first's hull, but only crosses it
        ([0, 0, 1, 10, 136], 0.7),
        ([20, 0, 4, 1, 0], 0.6),
        ([21, 0, 4, 1, 180], 0.5),
        ([22, 0, 4, 1, 0], 0.4),  # only a suppressed box overlaps it enough
        ([19, 0, 2, 1, 0], 0.3),  # exactly at the threshold
        ([0, 0, 0, 0, 0], 0.2),
        ([0, 0, 0, 0, 0], 0.2),
        ([20, 0, 4, 1, INF], 1.0),
        ([20, 0, 4, 1, 0], NAN),
    ]
    boxes, scores = (torch.tensor(column, dtype=dtype) for column in zip(*rows, strict=True))
    assert ops.nms(boxes, scores, 0.5).tolist() == [0, 1, 3, 5, 6, 7, 8]
    assert ops.batched_nms(boxes, scores, torch.arange(len(rows)) // 2, 0.5).tolist() == [0, 1, 2, 3, 4, 6, 7, 8]


@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.45, 0.8])
def test_crowds_agree_with_a_loop_over_shapely(ops, threshold):
    count = ops.size(150, 30)
    boxes, scores = clustered(count, count // 6, largest=0.4), torch.rand(count)
    assert_same(ops.nms(boxes, scores, threshold), nms_oracle(boxes, scores, threshold))


@pytest.mark.parametrize(("size", "distance"), [(1, 0), (1e-30, 0), (1e36, 0), (1, 1e7)])
def test_no_bound_hides_a_box_that_just_suppresses(ops, size, distance):
    """In each group one box covers an end of the other, which puts their centres as far apart as their IoU allows."""
    count, threshold = 48, 0.3
    whole = rotated_boxes(count, dtype=torch.float64)
    whole[:, 3] *= 10.0 ** -(torch.arange(count) % 16)
    whole[::3, 4] = 0
    share = threshold + torch.linspace(-0.002, 0.01, count)
    shift, radians = whole[:, 2] * (1 - share) / 2, whole[:, 4].deg2rad()
    end = whole + torch.stack([shift * radians.cos(), -shift * radians.sin(), -2 * shift, 0 * shift, 0 * shift], dim=1)
    boxes = torch.cat([whole, end]) * torch.tensor([size] * 4 + [1]) + torch.tensor([distance] * 2 + [0] * 3)
    boxes, scores, groups = boxes.float(), torch.rand(2 * count), torch.arange(count).repeat(2)
    wanted = greedy(reference.box_iou(boxes, boxes, "cxcywhr"), scores, groups, threshold)
    assert len(wanted) < 2 * count
    assert_same(ops.batched_nms(boxes, scores, groups, threshold), wanted)


def test_more_boxes_than_a_chunk(ops):
    boxes, scores, groups = clustered(1100, 900, largest=0.01), torch.rand(1100), torch.randint(2, (1100,))
    assert_same(ops.batched_nms(boxes, scores, groups, 0.4), reference.batched_nms(boxes, scores, groups, 0.4))
