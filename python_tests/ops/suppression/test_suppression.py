import pytest
import torch
import torchvision

from python_tests.ops.support import INF, NAN, assert_same, clustered_boxes, disjoint_boxes, random_boxes


def falling(count, dtype=torch.float32):
    return torch.linspace(0.9, 0.1, count, dtype=dtype)


@pytest.mark.parametrize(
    ("boxes", "groups", "dtype", "kept"),
    [
        ([[10, 10, 30, 30], [10, 10, 30, 30], [0, 0, 1000, 1000]], [79, 79, 0], torch.float16, [0, 2]),
        ([[-11, -11, -1, -1], [0, 0, 10, 10]], [1, 0], torch.float32, [0, 1]),
        ([[0, 0, 10, 10], [0, 0, 10, 10], [50, 50, NAN, 60]], [0, 0, 1], torch.float32, [0]),
        ([[0, 0, INF, 10], [0, 0, 10, 10], [0, 0, 10, 10]], [0, 0, 0], torch.float32, [1]),
        ([[0, 0, 10, 10]] * 5, [2**63 - 1, -(2**63), 2**32, 0, 2**32], torch.float32, [0, 1, 2, 3]),
        ([[5, 5, 5, 5], [5, 5, 5, 5], [9, 9, 1, 1], [9, 9, 1, 1]], [0] * 4, torch.float32, [0, 1, 2, 3]),
    ],
)
def test_cases_that_break_other_libraries(ops, boxes, groups, dtype, kept):
    boxes = torch.tensor(boxes, dtype=dtype)
    assert ops.batched_nms(boxes, falling(len(boxes), dtype), torch.tensor(groups), 0.5).tolist() == kept


def test_equal_scores_keep_their_order(ops):
    kept = ops.batched_nms(disjoint_boxes(1001), torch.ones(1001), torch.arange(1001) % 2, 0.5)
    assert kept.tolist() == list(range(1001))


def test_special_scores(ops, dtype):
    scores = torch.tensor([-0.0, NAN, -INF, 0.0, INF, -1, -NAN, 1e-42, -0.0], dtype=dtype)
    assert ops.nms(disjoint_boxes(9).to(dtype), scores, 0.5).tolist() == [4, 7, 0, 3, 8, 5, 2]


def test_an_iou_at_the_threshold_is_kept(ops, dtype):
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 3, 10]], dtype=dtype)
    just_below = torch.nextafter(torch.tensor(0.3, dtype=dtype), torch.tensor(0, dtype=dtype)).item()
    assert ops.nms(boxes, falling(2), 0.3).tolist() == [0, 1]
    assert ops.nms(boxes, falling(2), just_below).tolist() == [0]


def test_a_chain_in_which_each_box_decides_the_next(ops):
    count = ops.size(5000, 300)
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(count)[:, None] * torch.tensor([3.0, 0, 3, 0])
    assert ops.nms(boxes, falling(count), 0.5).tolist() == list(range(0, count, 2))


def thin_strips(count):
    boxes = random_boxes(count, largest=4 / count)
    boxes[::2, 2] += 1
    boxes[1::2, 3] += 1
    return boxes


LAYOUTS = {
    "clustered": lambda count: clustered_boxes(count, count // 20 + 1),
    "sparse": lambda count: random_boxes(count, largest=0.02),
    "identical": lambda count: torch.tensor([1.0, 2, 3, 4]).repeat(count, 1),
    "mixed sizes": lambda count: clustered_boxes(count, count // 5 + 1) * 4.0 ** torch.randint(-3, 4, (count, 1)),
    "one giant": lambda count: torch.cat([torch.tensor([[-1e9, -1e9, 1e9, 1e9]]), clustered_boxes(count - 1, 99)]),
    "strips": thin_strips,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("count", "when_slow", "threshold"), [(97, 33, 0.0), (1500, 150, 0.75), (6100, 1100, 0.5)])
def test_equals_torchvision(ops, layout, count, when_slow, threshold):
    boxes = LAYOUTS[layout](ops.size(count, when_slow))
    scores = torch.randperm(len(boxes)).float()
    assert_same(ops.nms(boxes, scores, threshold), torchvision.ops.nms(boxes, scores, threshold))


@pytest.mark.parametrize(("count", "when_slow", "groups"), [(700, 200, 3), (9000, 1300, 80)])
def test_groups_equal_torchvision_one_at_a_time(ops, dtype, count, when_slow, groups):
    boxes = clustered_boxes(ops.size(count, when_slow), 12, dtype=dtype)
    scores, idxs = torch.randperm(len(boxes)).to(dtype), torch.randint(groups, (len(boxes),)) * 10**15
    wanted = torchvision.ops.boxes._batched_nms_vanilla(boxes, scores, idxs, 0.5)
    assert_same(ops.batched_nms(boxes, scores, idxs, 0.5), wanted)


def test_half_a_million_boxes(ops):
    # The emulation gets just enough boxes to take the path for large inputs.
    cells = {"emulated": 3100, "reference": 700}.get(ops.name, ops.size(125_000, 700))
    cell = torch.randperm(4 * cells) % cells
    boxes, scores = disjoint_boxes(cells)[cell] + torch.rand(4 * cells, 4) * 0.05, torch.randperm(4 * cells).float()
    best = torch.zeros(cells).scatter_reduce(0, cell, scores, "amax")
    assert_same(scores[ops.nms(boxes, scores, 0.5)], best.sort(descending=True).values)
