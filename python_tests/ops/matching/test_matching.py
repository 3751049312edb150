import pytest
import torch
import torchvision
from torchvision.models.detection._utils import SSDMatcher

import fastdet
from python_tests.ops.matching.spec import match
from python_tests.ops.support import (
    INF,
    NAN,
    assert_same,
    random_boxes,
    random_priors,
    random_truths,
    reference,
    to_priors,
)

PRIORS = to_priors(torch.tensor([[0.0, 0, 10, 10], [4, 0, 14, 10], [50, 50, 60, 60]]))


@pytest.mark.parametrize(
    ("truths", "threshold", "matches"),
    [
        ([[0, 0, 10, 10], [1, 1, 6, 6]], 0.5, [0, 1, -1]),
        ([[0, 0, 10, 10], [200, 200, 210, 210]], 0.5, [0, -1, -1]),
        ([[0, 0, 10, 10]] * 3, 0.5, [0, 1, -1]),
        ([[5, 5, 5, 15], [15, 5, 5, 15], [4, 4, NAN, 16], [0, 0, INF, 10]], 0.0, [-1, -1, -1]),
        ([[5, 5, 5, 15], [200, 200, 210, 210]], 0.0, [1, 1, 1]),
        ([[0, 0, 10, 10]], 60 / 140, [0, 0, -1]),
        ([[2, 0, 12, 10]], 1.0, [0, -1, -1]),
    ],
)
def test_hand_computed(ops, dtype, truths, threshold, matches):
    labels = torch.zeros(1, len(truths), dtype=torch.int64)
    assert ops.match_priors(PRIORS, torch.tensor([truths], dtype=dtype), labels, threshold).tolist() == [matches]


def test_equals_torchvision_where_no_truths_compete(ops):
    priors, boxes = random_priors(ops.size(8732, 2100)), random_boxes(3, 6)
    anchors = torchvision.ops.box_convert(priors, "cxcywh", "xyxy")
    wanted = torch.stack([SSDMatcher(0.5)(torchvision.ops.box_iou(image, anchors)) for image in boxes])
    assert_same(ops.match_priors(priors, boxes, torch.zeros(3, 6, dtype=torch.int64)), wanted)


def test_equals_the_plain_algorithm_when_truths_compete_and_tie(ops, dtype):
    priors = to_priors((random_boxes(40, largest=0.6, dtype=dtype) * 8).round())
    boxes, labels = random_truths(3, 50, 2, dtype)
    boxes = (boxes * 8).round()
    wanted = [match(priors, *image, 0.4) for image in zip(boxes, labels, strict=True)]
    assert ops.match_priors(priors, boxes, labels, 0.4).tolist() == wanted


@pytest.mark.parametrize("identical", [False, True])
def test_a_crowd_of_truths(ops, identical):
    priors = random_priors(ops.size(3000, 300))
    boxes, labels = random_truths(2, ops.size(60, 20) if identical else ops.size(2500, 140), 5)
    boxes = boxes[:, :1].expand_as(boxes) if identical else boxes
    assert_same(ops.match_priors(priors, boxes, labels), reference.match_priors(priors, boxes, labels))


def test_pad_targets():
    first, nothing = torch.tensor([[1.0, 2, 3, 4], [5, 6, 7, 8]]), torch.tensor([])
    boxes, labels = fastdet.ops.pad_targets([nothing, first], [nothing, torch.tensor([3, 1])])
    assert_same(boxes, torch.stack([torch.zeros(2, 4), first]))
    assert_same(labels, torch.tensor([[-1, -1], [3, 1]]))
    assert [tensor.shape for tensor in fastdet.ops.pad_targets([], [])] == [(0, 0, 4), (0, 0)]
    with pytest.raises(ValueError, match=r"list_of_labels\[0\] must have shape \[2\], got \[1\]"):
        fastdet.ops.pad_targets([first], [torch.tensor([3])])
