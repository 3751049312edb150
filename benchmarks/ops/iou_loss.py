from functools import partial

import torch
import torchvision

from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import compiled_peer, eager, with_backward
from benchmarks.inputs import corners, seed


def predictions_and_truths(count):
    seed()
    centres, sizes = torch.rand(count, 2), 0.05 + 0.4 * torch.rand(count, 2)
    predicted = corners(centres + 0.3 * sizes * torch.randn(count, 2), sizes * (0.3 * torch.randn(count, 2)).exp())
    return predicted, corners(centres, sizes)


def torchvision_loss(name, predicted, truths, reduction, wrap=eager):
    loss = wrap(getattr(torchvision.ops, name))
    return with_backward(lambda boxes: loss(boxes, truths, reduction), predicted)


def pairs(count, **settings):
    return Case(f"{count:,} pairs", partial(predictions_and_truths, count), **settings)


def benchmark(name, **sections):
    return Benchmark(
        name,
        differentiable=1,
        options={"reduction": "sum"},
        peers={"torchvision": partial(torchvision_loss, name)},
        cpu_peers={"compiled torchvision": compiled_peer(partial(torchvision_loss, name))},
        headline=[pairs(100_000, goal=10)],
        typical=pairs(100_000),
        gpu_headline=[pairs(100_000)],
        **sections,
    )


BENCHMARKS = [
    benchmark("generalized_box_iou_loss"),
    benchmark("distance_box_iou_loss"),
    benchmark(
        "complete_box_iou_loss",
        sweep=[pairs(count) for count in (1, 1000, 1_000_000)],
        memory=[pairs(2_000_000, most_bytes=20e6, warm_up=partial(predictions_and_truths, 100_000))],
        gpu_others=[pairs(100), pairs(10_000_000)],
    ),
]
