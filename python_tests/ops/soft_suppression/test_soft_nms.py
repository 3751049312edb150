import math

import cv2
import pytest
import torch

from python_tests.ops.cpu import cpu, on_every_instruction_set
from python_tests.ops.soft_suppression.spec import plain_loop
from python_tests.ops.support import INF, NAN, clustered_boxes, disjoint_boxes, random_boxes, reference

# Their IoUs are 0.5 for rows 0 and 1, 0.25 for rows 0 and 2, and 0.5 for rows 1 and 2.
NESTED = torch.tensor([[0.0, 0, 8, 8], [0, 0, 8, 4], [0, 0, 4, 4]])
SCORES = torch.tensor([1.0, 0.75, 0.5])


def lists(kept):
    return kept[0].tolist(), pytest.approx(kept[1].tolist())


def test_gaussian_by_hand(ops, dtype):
    second, third = 0.75 * math.exp(-0.25 / 0.5), 0.5 * math.exp(-0.0625 / 0.5)
    assert second > third
    wanted = [0, 1, 2], [1, second, third * math.exp(-0.25 / 0.5)]
    assert lists(ops.soft_nms(NESTED.to(dtype), SCORES)) == wanted


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"iou_threshold": 0.5}, ([0, 2, 1], [1, 0.5, 0.1875])),  # row 2 overtakes row 1, and then lowers it
        ({"iou_threshold": 0.51}, ([0, 1, 2], [1, 0.75, 0.5])),
        ({"iou_threshold": 0.25}, ([0, 1, 2], [1, 0.375, 0.1875])),  # a tie at 0.375
        ({"score_threshold": 0.1875}, ([0, 2, 1], [1, 0.5, 0.1875])),
        ({"score_threshold": 0.19}, ([0, 2], [1, 0.5])),
        ({"score_threshold": 2}, ([], [])),
        ({"idxs": torch.tensor([7, -1, -1])}, ([0, 1, 2], [1, 0.75, 0.25])),
    ],
    ids=str,
)
def test_linear_by_hand(ops, options, wanted):
    assert lists(ops.soft_nms(NESTED, SCORES, method="linear", **options)) == wanted


def test_broken_and_empty_boxes(ops):
    boxes = torch.tensor(
        [[0, 0, NAN, 8], [0, 0, INF, 8], [2, 2, 2, 2], [2, 2, 2, 2], [8, 8, 0, 0], *[[0, 0, 8, 8]] * 3]
    )
    scores = torch.tensor([1, 1, 0.9, 0.9, 0.8, NAN, 0.5, 0.5])
    wanted = [2, 3, 4, 6, 7], [0.9, 0.9, 0.8, 0.5, 0]
    assert lists(ops.soft_nms(boxes, scores, method="linear", score_threshold=0)) == wanted


def test_equal_scores_keep_their_order(ops):
    count = ops.size(3001, 70)
    assert ops.soft_nms(disjoint_boxes(count).flip(0), torch.ones(count))[0].tolist() == list(range(count))


@pytest.mark.parametrize("method", ["gaussian", "linear"])
def test_agrees_with_opencv_and_a_plain_loop(ops, method):
    count = ops.size(300, 75)
    boxes, scores = (clustered_boxes(count, count // 6) * 2000).round(), torch.rand(count)
    rectangles = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dim=1).int().tolist()
    kind = getattr(cv2.dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
    final_scores, indices = cv2.dnn.softNMSBoxes(rectangles, scores.tolist(), 0.001, 0.3, 0, 0.5, kind)
    got = ops.soft_nms(boxes, scores, method=method)
    torch.testing.assert_close(got, (torch.tensor(indices).long(), torch.tensor(final_scores)))
    torch.testing.assert_close(got, plain_loop(boxes, scores, method=method))


def test_a_deep_tree_with_giants_and_outliers():
    boxes = random_boxes(4500, largest=0.03, dtype=torch.float64)
    boxes[::500], boxes[1::500] = random_boxes(9, largest=0.9), random_boxes(9) + 1e9
    scores = torch.rand(4500, dtype=torch.float64)
    wanted = reference.soft_nms(boxes, scores, score_threshold=0.5)
    for got in on_every_instruction_set(lambda: cpu.soft_nms(boxes, scores, score_threshold=0.5)):
        torch.testing.assert_close(got, wanted)
