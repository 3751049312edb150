from functools import cache, partial

import torch
import torchvision
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.retinanet import _default_anchorgen

from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation, compiled_peer, eager
from benchmarks.inputs import corners, seed
from benchmarks.ops.matching import torchvision_targets

SIDE = 800  # which gives RetinaNet 120,087 anchors
# The fewest and most truths in an image, and their least and greatest side as a share of the image's.
ORDINARY, DENSE = (1, 16, 0.05, 0.5), (100, 600, 0.01, 0.06)


@cache
def retinanet_anchors(side):
    levels = [torch.empty(1, 1, -(-side // stride), -(-side // stride)) for stride in (8, 16, 32, 64, 128)]
    return _default_anchorgen()(ImageList(torch.empty(1, 3, side, side), [(side, side)]), levels)[0]


def anchors_and_truths(batch, crowd, side=SIDE, classes=91):
    seed()
    fewest, most, least_side, greatest_side = crowd
    sizes = least_side + (greatest_side - least_side) * torch.rand(batch, most, 2)
    boxes = side * corners(sizes / 2 + (1 - sizes) * torch.rand(batch, most, 2), sizes)
    padding = torch.arange(most) >= torch.randint(fewest, most + 1, (batch, 1))
    return retinanet_anchors(side), boxes, torch.randint(classes, (batch, most)).masked_fill(padding, -1)


def torchvision_match_image(boxes, anchors):
    return Matcher(0.5, 0.4, allow_low_quality_matches=True)(torchvision.ops.box_iou(boxes, anchors))


def torchvision_match_anchors(anchors, boxes, labels, wrap=eager):
    targets, match = torchvision_targets(boxes, labels), wrap(torchvision_match_image)
    return Implementation(lambda: [match(target["boxes"], anchors) for target in targets], torch.stack)


ORDINARY_CASE = partial(Case, "2 x 120,087, up to 16 truths", partial(anchors_and_truths, 2, ORDINARY))
DENSE_CASE = partial(Case, "2 x 120,087, 100 to 600 truths", partial(anchors_and_truths, 2, DENSE))

BENCHMARKS = [
    Benchmark(
        "match_anchors",
        peers={"torchvision": torchvision_match_anchors},
        cpu_peers={"compiled torchvision": compiled_peer(torchvision_match_anchors, dynamic=True)},
        headline=[ORDINARY_CASE(goal=100), DENSE_CASE(goal=100)],
        typical=Case("2 x 30,690", partial(anchors_and_truths, 2, ORDINARY, 400)),
        sweep=[
            Case("1 x 207, 1 truth", partial(anchors_and_truths, 1, (1, 1, 0.3, 0.5), 32)),
            Case("1 x 120,087", partial(anchors_and_truths, 1, ORDINARY)),
            Case("64 x 19,206", partial(anchors_and_truths, 64, ORDINARY, 320)),
            Case("1 x 1,227,600", partial(anchors_and_truths, 1, ORDINARY, 2560)),
            Case("1 x 30,690, 600 large truths", partial(anchors_and_truths, 1, (600, 600, 0.3, 0.9), 400)),
            Case("1 x 12,276, 5,000 truths", partial(anchors_and_truths, 1, (5000, 5000, 0.01, 0.06), 256)),
        ],
        memory=[DENSE_CASE(most_bytes=20e6, warm_up=partial(anchors_and_truths, 2, ORDINARY, 64))],
        gpu_headline=[ORDINARY_CASE(), DENSE_CASE()],
    )
]
