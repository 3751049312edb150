from functools import partial

import torch
import torchvision
from torchvision.models.detection._utils import SSDMatcher

from benchmarks import inputs
from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation, compiled_peer, eager
from benchmarks.inputs import SSD_PRIORS, SSD_SIZES, truths
from benchmarks.peers import prior_corners


def match_priors_inputs(batch, most_truths, prior_count=SSD_PRIORS, identical=False):
    return inputs.priors(prior_count), *truths(batch, most_truths, identical=identical)


def torchvision_targets(boxes, labels):
    return [{"boxes": b[ids >= 0], "labels": ids[ids >= 0] + 1} for b, ids in zip(boxes, labels, strict=True)]


def torchvision_match_image(boxes, anchors):
    return SSDMatcher(0.5)(torchvision.ops.box_iou(boxes, anchors))


def torchvision_match(targets, anchors, match=torchvision_match_image):
    return [match(target["boxes"], anchors) for target in targets]


def torchvision_match_priors(priors, boxes, labels, wrap=eager):
    targets, anchors = torchvision_targets(boxes, labels), prior_corners(priors)
    return Implementation(partial(torchvision_match, targets, anchors, wrap(torchvision_match_image)), torch.stack)


def up_to(batch, most, **settings):
    return Case(f"batch {batch}, up to {most} truths", partial(match_priors_inputs, batch, most), **settings)


BENCHMARKS = [
    Benchmark(
        "match_priors",
        peers={"torchvision": torchvision_match_priors},
        cpu_peers={"compiled torchvision": compiled_peer(torchvision_match_priors, dynamic=True)},
        headline=[up_to(32, most, goal=30) for most in (8, 40)],
        typical=Case("batch 8", partial(match_priors_inputs, 8, 8)),
        sweep=[
            # With few priors, truths compete for them, and torchvision resolves that differently.
            *(
                Case(label, partial(match_priors_inputs, batch, 8, priors), ties=priors < 1000)
                for label, batch, priors in SSD_SIZES
            ),
            up_to(8, 1),
            up_to(8, 400, ties=True),
            Case("100 identical truths", partial(match_priors_inputs, 8, 100, identical=True), ties=True),
        ],
        memory=[up_to(32, 300, most_bytes=10e6, warm_up=partial(match_priors_inputs, 2, 300))],
        gpu_headline=[up_to(32, most, goal=50, goal_peer="torchvision") for most in (8, 40)],
        gpu_others=[up_to(8, 400, ties=True)],
    )
]
