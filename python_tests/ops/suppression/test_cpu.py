"""The CPU kernels' shortcuts, on inputs that are large or awkward enough to take them."""

import pytest
import torch
from torchvision.ops import nms as torchvision_nms

from python_tests.ops.cpu import assert_always, cpu
from python_tests.ops.support import (
    INF,
    clustered_boxes,
)

COUNT = 3000  # enough for nms to leave sweeping for its grid


def jittered(centres, sizes):
    """Two overlapping boxes for each object."""
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1).repeat(2, 1)
    return boxes + 0.15 * torch.randn_like(boxes) * sizes.repeat(2, 2)


def pairs(spread=1.0, octaves=0, shape=(1, 1)):
    sizes = 2 ** (-octaves * torch.rand(COUNT // 2, 2)) * torch.tensor(shape) / 50
    return jittered(spread * torch.rand(COUNT // 2, 2), sizes)


def with_rows(boxes, rows):
    boxes[:: COUNT // 100] = torch.tensor(rows).repeat(100 // len(rows), 1)
    return boxes


SCENES = {
    "sizes over 24 octaves": lambda: pairs(spread=0.05, octaves=24),
    "crossing strips": lambda: torch.cat([pairs(shape=(50, 0.1))[::2], pairs(shape=(0.1, 50))[::2]]),
    "nested boxes": lambda: jittered(torch.zeros(COUNT // 2, 2), 2 ** (20 * torch.rand(COUNT // 2, 2))),
    "far-apart crowds": lambda: pairs() + torch.tensor([-3000.0, 0, 5000])[torch.arange(COUNT) % 3, None],
    "coarse coordinates": lambda: pairs(spread=4) * 100 + 2**23,
    "far from the origin": lambda: pairs().double() + 1e9,
    "as far as doubles go": lambda: pairs(spread=4).double() * 100 - 2**52,
    "areas that underflow": lambda: pairs(octaves=3) * 1e-20,
    "areas that overflow": lambda: pairs(octaves=3) * 1e21,
    "outliers": lambda: with_rows(pairs(), [[1e18, 1e18, 1.1e18, 1.1e18], [-1e19, -1e3, 1e19, 1e3]]),
    "empty and inverted boxes": lambda: with_rows(pairs(), [[0.5, 0.5, 0.5, 0.5], [0.6, 0.1, 0.4, 0.9]]),
}


def greedy(boxes, scores, threshold, groups=None):
    """The greedy rule on the whole IoU matrix, which the suite shows to be exact."""
    beats = cpu.box_iou(boxes, boxes) > threshold
    beats = (beats if groups is None else beats & (groups[:, None] == groups)).numpy()
    suppressed, kept = (scores.isnan() | ~boxes.isfinite().all(1)).numpy(), []
    for row in scores.argsort(descending=True, stable=True).tolist():
        if not suppressed[row]:
            kept.append(row)
            suppressed |= beats[row]
    return torch.tensor(kept)


@pytest.mark.parametrize("threshold", [0, 0.002, 0.3, 0.7])
@pytest.mark.parametrize("scene", SCENES)
def test_the_nms_grid_misses_no_pair(scene, threshold):
    boxes = SCENES[scene]()
    scores = torch.rand(COUNT, dtype=boxes.dtype)
    assert_always(lambda: cpu.nms(boxes, scores, threshold), greedy(boxes, scores, threshold))


@pytest.mark.parametrize(("group_count", "threshold"), [(30, 0.5), (700, 0.1), (700, 0)])
@pytest.mark.parametrize("scene", SCENES)
def test_small_groups_miss_no_pair(scene, group_count, threshold):
    boxes = SCENES[scene]()
    scores, groups = (
        torch.randint(50, (COUNT,)).to(boxes.dtype),
        torch.randint(group_count, (COUNT // 2,)).repeat(2) - 9,
    )
    scores[::37], boxes[::41, 2] = torch.nan, INF
    assert_always(lambda: cpu.batched_nms(boxes, scores, groups, threshold), greedy(boxes, scores, threshold, groups))


@pytest.mark.parametrize("length", [4, 12, 100])
def test_every_other_box_of_a_chain_survives(length):
    """Each box overlaps only its neighbours, so its fate hangs on all the better ones."""
    link, groups = torch.arange(2400) % length, torch.arange(2400) // length
    boxes, order = torch.tensor([0.0, 0, 8, 8]) + link[:, None] * torch.tensor([2, 0, 2, 0]), torch.randperm(2400)
    scores = torch.linspace(1, 0, 2400)
    assert_always(
        lambda: order[cpu.batched_nms(boxes[order], scores[order], groups[order], 0.5)], torch.arange(0, 2400, 2)
    )


def test_identical_boxes_all_survive_a_threshold_of_1(dtype):
    boxes, scores = torch.tensor([0.1, 0.2, 0.7, 0.9], dtype=dtype).repeat(200_000, 1), torch.ones(200_000, dtype=dtype)
    boxes[0, 0] = INF
    assert_always(lambda: cpu.nms(boxes, scores, 1), torch.arange(1, 200_000))


@pytest.mark.parametrize("threshold", [0.002, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("edge", range(4))
def test_a_box_reaches_the_farthest_centre_that_it_can_suppress(dtype, edge, threshold):
    """That belongs to a kept box stretched past one edge, until their IoU is barely above the threshold."""
    low = (torch.cartesian_prod(torch.arange(50), torch.arange(50)) + torch.rand(2500, 2, dtype=dtype) / 2 - 25) * 5
    kept = torch.cat([low, low + threshold], dim=1)
    stretched = kept.clone()
    stretched[:, edge] += (1 if edge >= 2 else -1) * (1 - threshold) * 0.99
    scores = torch.linspace(1, 0, 5000, dtype=dtype)
    boxes, groups = torch.cat([kept, stretched]), torch.arange(5000) % 500
    assert_always(lambda: cpu.nms(boxes, scores, threshold), torch.arange(2500))
    for order in (torch.arange(5000), torch.arange(5000).flip(0)):
        arguments = boxes[order], scores[order], groups[order], threshold
        assert_always(lambda arguments=arguments: cpu.batched_nms(*arguments), order[:2500])


@pytest.mark.parametrize("count", [13, 300, 70_000])
def test_scores_that_differ_only_in_their_last_bits_are_sorted(dtype, count):
    scores = 1 + torch.randint(count // 2, (count,)).to(dtype) * torch.finfo(dtype).eps
    scores[:4] = torch.tensor([INF, -INF, 1e-30, -1])
    assert_always(lambda: cpu.nms(torch.zeros(count, 4), scores, 0.5), scores.argsort(descending=True, stable=True))


@pytest.mark.parametrize("step", [1, 10**6, -(2**58)])
def test_groups_large_enough_for_threads_and_the_grid(step):
    boxes, scores, groups = (
        clustered_boxes(9000, 4000, largest=0.02),
        torch.randperm(9000) / 9000,
        torch.arange(9000) % 3,
    )
    kept = torch.cat([group + 3 * torchvision_nms(boxes[group::3], scores[group::3], 0.5) for group in range(3)])
    assert_always(
        lambda: cpu.batched_nms(boxes, scores, groups * step, 0.5), kept[scores[kept].argsort(descending=True)]
    )
