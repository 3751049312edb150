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
    "areas that underflow": lambda: pairs(octaves=3) * 1e-20,
    "areas that overflow": lambda: pairs(octaves=3) * 1e21,
    "outliers": lambda: with_rows(pairs(), [[1e18, 1e18, 1.1e18, 1.1e18], [-1e19, -1e3, 1e19, 1e3]]),
    "empty and inverted boxes": lambda: with_rows(pairs(), [[0.5, 0.5, 0.5, 0.5], [0.6, 0.1, 0.4, 0.9]]),
}


@pytest.mark.parametrize("threshold", [0, 0.002, 0.3, 0.7])
@pytest.mark.parametrize("scene", SCENES)
def test_the_nms_grid_misses_no_pair(scene, threshold):
    boxes, scores = SCENES[scene](), torch.rand(COUNT)
    # The greedy rule on the whole IoU matrix, which the suite shows to be exact.
    beats = (cpu.box_iou(boxes, boxes) > threshold).numpy()
    struck, wanted = beats[0] & False, []
    for row in scores.argsort(descending=True, stable=True).tolist():
        if not struck[row]:
            wanted.append(row)
            struck |= beats[row]
    assert_always(lambda: cpu.nms(boxes, scores, threshold), torch.tensor(wanted))


@pytest.mark.parametrize("threshold", [0.002, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("edge", range(4))
def test_the_nms_grid_reaches_the_farthest_centre_that_it_can_suppress(dtype, edge, threshold):
    """That belongs to the winner stretched past one edge, until their IoU is barely above the threshold."""
    low = (torch.cartesian_prod(torch.arange(50), torch.arange(50)) + torch.rand(2500, 2, dtype=dtype) / 2 - 25) * 5
    winners = torch.cat([low, low + threshold], dim=1)
    stretched = winners.clone()
    stretched[:, edge] += (1 if edge >= 2 else -1) * (1 - threshold) * 0.99
    scores = torch.linspace(1, 0, 5000, dtype=dtype)
    assert_always(lambda: cpu.nms(torch.cat([winners, stretched]), scores, threshold), torch.arange(2500))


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
