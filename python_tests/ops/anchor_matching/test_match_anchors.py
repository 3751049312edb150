import pytest
import torch
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.retinanet import _default_anchorgen

from python_tests.ops.anchor_matching.spec import by_torchvision
from python_tests.ops.support import INF, NAN, assert_as_reference, assert_same, random_boxes, random_truths

ANCHORS = torch.tensor([[0.0, 0, 10, 10], [4, 0, 14, 10], [50, 50, 60, 60]])
CASES = {
    "between the thresholds is ignored": ([[0, 0, 10, 10]], (0.5, 0.4, True), [0, -2, -1]),
    "an IoU at high is matched": ([[0, 0, 10, 10]], (60 / 140, 0.1, False), [0, 0, -1]),
    "an IoU at low is ignored": ([[0, 0, 10, 10]], (0.5, 60 / 140, False), [0, -2, -1]),
    "no rescue": ([[1, 1, 3, 3]], (0.5, 0.4, False), [-1, -1, -1]),
    "all that tie are rescued": ([[5, 1, 7, 3]], (0.5, 0.4, True), [0, 0, -1]),
    "a rescued anchor takes its own best truth": ([[1, 1, 3, 3], [3, 0, 14, 10]], (0.9, 0.9, True), [1, 1, -1]),
    "even one below low": ([[0, 0, 1, 1], [9, 0, 12, 10]], (0.9, 0.9, True), [1, 1, -1]),
    "a truth that overlaps nothing rescues nothing": ([[200, 200, 210, 210]], (0.5, 0.4, True), [-1, -1, -1]),
    "equal truths give the first": ([[50, 50, 60, 60]] * 2, (0.5, 0.4, True), [-1, -1, 0]),
    "broken truths": ([[5, 5, 5, 15], [15, 5, 5, 15], [4, 4, NAN, 16], [0, 0, INF, 10]], (0.5, 0, True), [-1] * 3),
    "a low of 0 ignores all the rest": ([[50, 50, 60, 60]], (0.5, 0, True), [-2, -2, 0]),
    "a high of 0 gives the first object": ([[5, 5, 5, 15], [200, 200, 210, 210]], (0, 0, False), [1, 1, 1]),
}


@pytest.mark.parametrize("case", CASES)
def test_hand_computed(ops, dtype, case):
    truths, settings, matches = CASES[case]
    labels = torch.zeros(1, len(truths), dtype=torch.int64)
    assert ops.match_anchors(ANCHORS, torch.tensor([truths], dtype=dtype), labels, *settings).tolist() == [matches]


def retinanet_anchors(side):
    levels = [torch.empty(1, 1, -(-side // stride), -(-side // stride)) for stride in (8, 16, 32, 64, 128)]
    return _default_anchorgen()(ImageList(torch.empty(1, 3, side, side), [(side, side)]), levels)[0]


@pytest.mark.parametrize("settings", [(0.5, 0.4, True), (0.7, 0.3, True), (0.5, 0.5, False)], ids=str)
@pytest.mark.parametrize("largest", [0.04, 0.7], ids=["small", "large"])
def test_equals_torchvision_on_the_anchors_of_retinanet(ops, settings, largest):
    """A small truth lies inside many equal anchors, so the rescue rests on exact ties."""
    side, count = ops.size(400, 48), ops.size(40, 12)
    arguments = retinanet_anchors(side), random_boxes(2, count, largest=largest) * side, random_truths(2, count, 3)[1]
    assert_same(ops.match_anchors(*arguments, *settings), by_torchvision(*arguments, *settings))


def test_a_crowd_of_truths(ops):
    assert_as_reference(
        ops, "match_anchors", random_boxes(ops.size(900, 130)), *random_truths(1, ops.size(5000, 99), 3)
    )
