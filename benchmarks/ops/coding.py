from functools import partial

import torch

from benchmarks import inputs
from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation, compiled
from benchmarks.inputs import SSD_PRIORS, SSD_SIZES, seed
from benchmarks.peers import CODER, prior_corners
from fastdet import ops
from fastdet.ops.coding import reference


def decode_boxes_inputs(batch, prior_count=SSD_PRIORS):
    seed()
    return torch.randn(batch, prior_count, 4), inputs.priors(prior_count)


def encode_boxes_inputs(batch, prior_count=SSD_PRIORS):
    return ops.decode_boxes(*decode_boxes_inputs(batch, prior_count)), inputs.priors(prior_count)


def torchvision_encode_boxes(boxes, priors):
    flat, anchors = boxes.flatten(0, 1), prior_corners(priors).repeat(len(boxes), 1)
    return Implementation(lambda: CODER.encode_single(flat, anchors), lambda result: result.view_as(boxes))


def torchvision_decode_boxes(offsets, priors):
    flat, anchors = offsets.flatten(0, 1), prior_corners(priors).repeat(len(offsets), 1)
    return Implementation(lambda: CODER.decode_single(flat, anchors), lambda result: result.view_as(offsets))


def coder(operator, generate, peer):
    return Benchmark(
        operator,
        peers={"torchvision": peer},
        compiled=lambda *arguments: compiled(getattr(reference, operator), *arguments, 0.1, 0.2),
        headline=[Case("batch 32", partial(generate, 32), goal=8)],
        typical=Case("batch 8", partial(generate, 8)),
        sweep=[Case(label, partial(generate, batch, priors)) for label, batch, priors in SSD_SIZES],
        gpu_headline=[Case("batch 4,096", partial(generate, 4096))],
        gpu_others=[Case("batch 32", partial(generate, 32))],
    )


BENCHMARKS = [
    coder("encode_boxes", encode_boxes_inputs, torchvision_encode_boxes),
    coder("decode_boxes", decode_boxes_inputs, torchvision_decode_boxes),
]
