import pytest
import torch
import torchvision

from python_tests.ops.support import INF, NAN, assert_same, random_boxes, reference


def test_hand_computed(ops, dtype):
    first = torch.tensor([[0, 0, 10, 10], [-4, -4, 0, 0]], dtype=dtype)
    second = torch.tensor([[0, 0, 10, 5], [10, 0, 20, 10], [-2, -2, 2, 2]], dtype=dtype)
    assert_same(ops.box_iou(first, second), torch.tensor([[0.5, 0, 4 / 112], [0, 0, 4 / 28]], dtype=dtype))


@pytest.mark.parametrize("box", [[5, 5, 5, 5], [9, 9, 1, 1], [0, 0, NAN, 9], [0, 0, INF, 9], [-3e38, 0, 3e38, 9]])
def test_a_degenerate_box_overlaps_nothing(ops, box):
    boxes = torch.tensor([box, [0, 0, 10, 10]], dtype=torch.float32, requires_grad=True)
    iou = ops.box_iou(boxes, boxes)
    assert iou.tolist() == [[0, 0], [0, 1]]
    assert torch.autograd.grad(iou.sum(), boxes)[0].abs().max() < 1e-6


@pytest.mark.parametrize("shape", [(1, 1), (301, 3), (5, 1027), (130, 16), (67, 260), (1100, 21), (33, 126)])
def test_equals_torchvision_bit_for_bit(ops, dtype, shape):
    first, second = (random_boxes(count, dtype=dtype) for count in shape)
    assert_same(ops.box_iou(first, second), torchvision.ops.box_iou(first, second))


def test_tiny_boxes_keep_their_subnormal_areas(ops):
    boxes = random_boxes(40) * 1e-20
    assert_same(ops.box_iou(boxes, boxes), reference.box_iou(boxes, boxes))
    assert ops.box_iou(boxes, boxes).diagonal().max() == 1


@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
def test_other_formats(ops, fmt):
    boxes = random_boxes(9)
    converted = torchvision.ops.box_convert(boxes, "xyxy", fmt)
    torch.testing.assert_close(ops.box_iou(converted, converted, fmt), torchvision.ops.box_iou(boxes, boxes))


def test_leading_dimensions_broadcast(ops):
    first, second = random_boxes(2, 1, 5), random_boxes(3, 7)
    wanted = torch.stack([torch.stack([torchvision.ops.box_iou(a[0], b) for b in second]) for a in first])
    assert_same(ops.box_iou(first, second), wanted)
