from functools import partial

import pytest
import torch
import torchvision

from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation, compiled, compiled_peer, eager, with_backward
from benchmarks.inputs import corners, seed
from fastdet.ops.iou import reference


def box_iou_inputs(rows, columns):
    seed()
    return tuple(corners(torch.rand(count, 2), 0.05 + 0.4 * torch.rand(count, 2)) for count in (rows, columns))


def torchvision_box_iou(boxes1, boxes2, wrap=eager):
    return Implementation(partial(wrap(torchvision.ops.box_iou), boxes1, boxes2))


def powerboxes_iou(boxes1, boxes2, function="iou_distance"):
    distance = getattr(pytest.importorskip("powerboxes"), function)
    boxes1, boxes2 = boxes1.numpy(), boxes2.numpy()
    return Implementation(lambda: distance(boxes1, boxes2), lambda result: torch.from_numpy(1 - result))


def pairs(rows, columns, **settings):
    return Case(f"{rows:,} x {columns:,}", partial(box_iou_inputs, rows, columns), **settings)


def torchvision_with_backward(name, boxes1, boxes2, wrap=eager):
    return with_backward(wrap(getattr(torchvision.ops, name)), boxes1, boxes2)


def pairs_with_backward(rows, columns, **settings):
    return Case(f"{rows:,} x {columns:,}, with backward", partial(box_iou_inputs, rows, columns), **settings)


def differentiated(name, **sections):
    return Benchmark(
        name,
        differentiable=2,
        peers={"torchvision": partial(torchvision_with_backward, name)},
        cpu_peers={"compiled torchvision": compiled_peer(partial(torchvision_with_backward, name))},
        headline=[pairs_with_backward(2000, 2000, goal=30)],
        typical=pairs_with_backward(1000, 1000),
        gpu_headline=[pairs_with_backward(10_000, 10_000)],
        **sections,
    )


# The backward pass's input, which the measured call has to make.
UPSTREAM = 6000 * 6000 * 4

BENCHMARKS = [
    Benchmark(
        "box_iou",
        peers={"torchvision": torchvision_box_iou},
        cpu_peers={
            "compiled torchvision": compiled_peer(torchvision_box_iou),
            "powerboxes": powerboxes_iou,
            "powerboxes parallel": partial(powerboxes_iou, function="parallel_iou_distance"),
        },
        compiled=partial(compiled, reference.box_iou),
        headline=[pairs(8732, 16, goal=3), pairs(2000, 2000, goal=5)],
        typical=pairs(1000, 1000),
        sweep=[
            pairs(*sizes)
            for sizes in ((1, 1), (8732, 1), (1, 8732), (16, 8732), (8732, 17), (87_320, 16), (6000, 6000))
        ],
        gpu_headline=[pairs(20_000, 20_000)],
        gpu_others=[pairs(8732, 16), pairs(10_001, 10_001), pairs(4_000_000, 16)],
    ),
    differentiated("box_iou"),
    differentiated("generalized_box_iou"),
    differentiated("distance_box_iou"),
    differentiated(
        "complete_box_iou",
        sweep=[pairs_with_backward(*sizes) for sizes in ((1, 1), (300, 40), (87_320, 5), (16, 87_320))],
        memory=[pairs_with_backward(6000, 6000, most_bytes=UPSTREAM + 20e6, warm_up=partial(box_iou_inputs, 600, 600))],
        gpu_others=[pairs_with_backward(300, 40), pairs_with_backward(1_000_000, 16)],
    ),
]
