"""Cases worked by hand. Boxes share their centre and shape where they can, so that CIoU is a ratio of areas."""

import pytest
import torch

import fastdet
from python_tests.ops.support import INF, NAN, reference
from python_tests.ops.task_aligned.spec import boxes_around, scattered_points


def square(side, centre=50.0):
    return [centre - side / 2] * 2 + [centre + side / 2] * 2


def assign(ops, scores, predicted, boxes, labels=None, points=None, **rule):
    """For one image. Points lie at the common centre unless they are given."""
    points = torch.tensor(points or [[50, 50]] * len(predicted)).float()
    outputs = torch.tensor(scores).view(1, len(points), -1), torch.tensor([predicted]).float()
    truths = torch.tensor([boxes]).float(), torch.tensor([labels or [0] * len(boxes)])
    matches, targets = ops.assign_task_aligned(*outputs, points, *truths, **rule)
    return matches[0].tolist(), pytest.approx(targets[0].tolist(), rel=1e-4, nan_ok=True)


def test_targets_are_metrics_scaled_to_the_best_overlap(ops):
    # Overlaps 0.81, 0.64 and 0.25 give the metrics 0.081, 0.64 and 0.2.
    got = assign(ops, [0.01, 1, 0.64], [square(90), square(80), square(50)], [square(100)], beta=1)
    assert got == ([0, 0, 0], [0.081 * 0.81 / 0.64, 0.81, 0.2 * 0.81 / 0.64])


@pytest.mark.parametrize("cut", ["top_k", "second_top_k"])
def test_the_best_overlap_is_among_the_points_that_remain(ops, cut):
    got = assign(ops, [0.01, 1, 0.64], [square(90), square(80), square(50)], [square(100)], beta=1, **{cut: 2})
    assert got == ([-1, 0, 0], [0, 0.64, 0.2])


@pytest.mark.parametrize("top_k", [1, 16, 33])
def test_ties_go_to_the_lower_point_and_truth(ops, top_k):
    matches, _ = assign(ops, [0.5] * 150, [square(90)] * 150, [square(100)] * 3, labels=[-1, 0, 0], top_k=top_k)
    assert matches == [1] * top_k + [-1] * (150 - top_k)


def test_a_point_on_an_edge_is_outside(ops):
    points = [[0, 50], [50, 0], [100, 50], [50, 100], [0.01, 99.99], [NAN, 50], [50, INF]]
    assert assign(ops, [0.5] * 7, [square(90)] * 7, [square(100)], points=points)[0] == [-1] * 4 + [0, -1, -1]


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [({}, [0, -1, 0]), ({"min_side": 0}, [-1, -1, -1]), ({"enlarge_below": 8}, [0, -1, -1])],
    ids=["today", "no enlargement", "only below 8"],
)
def test_a_truth_between_the_points_grows_for_finding_candidates_only(ops, rule, wanted):
    box = [48, 45, 52, 55]
    got = assign(ops, [1.0] * 3, [box] * 3, [box], points=[[57, 50], [58, 50], [50, 43]], **rule)
    assert got == (wanted, [match + 1 for match in wanted])


def test_a_contested_point_goes_to_the_closest_truth_even_if_that_did_not_pick_it(ops):
    # The third truth prefers the second point, which the others lose the first to without getting.
    scores, boxes = [[1, 0.01], [0.01, 1]], [square(100), square(90), square(80)]
    got = assign(ops, scores, [square(80)] * 2, boxes, labels=[0, 0, 1], top_k=1)
    assert got == ([2, 2], [0.1, 1])


def test_a_point_that_one_truth_picks_stays_with_it(ops):
    scores = [[1, 0.01], [0.01, 1]]
    assert assign(ops, scores, [square(80)] * 2, [square(100), square(80)], labels=[0, 1], top_k=1)[0] == [0, 1]


def test_a_contested_point_never_goes_to_a_truth_that_it_is_outside(ops):
    boxes = [[60, 60, 90, 90], square(100), square(90)]
    assert assign(ops, [1.0], [boxes[0]], boxes, beta=0)[0] == [2]
    # Nor when it overlaps none of them.
    assert assign(ops, [1.0], [square(10, centre=500)], boxes, beta=0) == ([1], [0])


def test_a_metric_of_zero_is_not_picked(ops):
    got = assign(ops, [0, 1, 1.0], [square(90), square(10, centre=500), [60, 60, 40, 40]], [square(100)])
    assert got == ([-1] * 3, [0] * 3)


def test_eps_shrinks_the_targets_of_a_poor_truth(ops):
    metric = 1e-4**0.5 * 0.04**6
    assert assign(ops, [1e-4], [square(20)], [square(100)]) == ([0], [0.04 * metric / (metric + 1e-9)])
    assert assign(ops, [1e-4], [square(20)], [square(100)], eps=1e-30) == ([0], [0.04])


def test_truths_that_do_not_count(ops):
    boxes = [square(0), [60, 40, 40, 60], [NAN, 0, 100, 100], [0, 0, INF, 100], square(90), square(100)]
    assert assign(ops, [1.0], [square(90)], boxes, labels=[0, 0, 0, 0, -1, 0]) == ([5], [0.81])


@pytest.mark.parametrize(("score", "side"), [(NAN, 10), (1.5, 10), (-0.5, 10), (0.5, NAN), (0.5, INF)])
def test_a_diverged_candidate_shows_in_its_truths_targets(ops, score, side):
    predicted, points = [square(100), square(side), square(90), square(20, 200)], [[50, 50]] * 3 + [[200, 200]]
    got = assign(ops, [1, score, 1, 1.0], predicted, [square(100), square(20, 200)], points=points, top_k=2)
    assert got == ([0, 0, -1, 1], [NAN, NAN, 0, 1])


def test_a_bad_label_turns_its_images_targets_nan_where_it_cannot_raise(ops):
    boxes, labels = torch.tensor([[square(100)]] * 3), torch.tensor([[1], [0], [-2]])
    tensors = [tensor.to(ops.device) for tensor in (torch.ones(3, 1, 1), boxes, torch.ones(1, 2), boxes, labels)]
    matches, targets = torch.ops.fastdet.assign_task_aligned(*tensors, 10, None, 0.5, 6.0, 0.0, 0.0, 1e-9)
    assert matches.tolist() == [[-1], [0], [-1]]
    assert targets.isnan().tolist() == [[True], [False], [True]]


def test_many_points_in_any_order(ops):
    """Enough for every level of each backend's index of the points."""
    points = scattered_points(ops.size(70_000, 17_000), torch.float64)
    if ops.slow:  # most of them far from any truth
        points[300:-300] += 1000
    scores, predicted = torch.rand(1, len(points), 1), boxes_around(points, 1)
    truths = torch.tensor([[[1, 60, 9, 66], [30, 0, 34, 3], [0, 61, 5, 66.0]]]), torch.zeros(1, 3, dtype=torch.int64)
    wanted = reference.assign_task_aligned(scores, predicted, points, *truths, min_side=0)
    assert set(wanted.matches[0].tolist()) == {-1, 0, 1, 2}
    order = torch.arange(len(points)) if ops.slow else torch.randperm(len(points))
    got = ops.assign_task_aligned(scores[:, order], predicted[:, order], points[order], *truths, min_side=0)
    torch.testing.assert_close(got, fastdet.ops.Assignment(wanted.matches[:, order], wanted.targets[:, order]))
