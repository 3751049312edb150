"""What the families' seeded inputs share."""

import math
import os
from functools import cache
from pathlib import Path

import pytest
import torch

from fastdet.models.priors import PriorLayout

SEED = int(os.environ.get("FASTDET_BENCH_SEED", "0"))
SSD_PRIORS = 8732
# A label, a batch size and a number of priors.
SSD_SIZES = [
    (f"batch {batch}, {priors:,} priors", batch, priors)
    for batch, priors in ((1, 1), (1, 100), (1, 8732), (128, 8732), (32, 87_320))
]
BOXES_PER_CLUSTER = 20


def seed():
    torch.manual_seed(SEED)


def corners(centres, sizes):
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def _scattered(count):
    """Boxes of 10 to 60 pixels, 400 to the megapixel."""
    return corners(100 + torch.rand(count, 2) * 50 * math.sqrt(count), 10 + 50 * torch.rand(count, 2))


def _clustered(count, clusters=None):
    """A detector's proposals: each object's box many times, with edges that are off by about 8% of its size."""
    objects = _scattered(clusters or max(count // BOXES_PER_CLUSTER, 1))
    boxes = objects[torch.randint(len(objects), (count,))]
    return boxes + 0.08 * torch.randn(count, 4) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)


def _disjoint(count):
    side = math.isqrt(count) + 1
    return corners(2.0 * torch.stack([torch.arange(count) % side, torch.arange(count) // side], dim=1) + 1, 1)


def _giant(count):
    boxes = _scattered(count)
    boxes[0] = torch.tensor([0, 0, 1e6, 1e6])
    return boxes


def _strips(count):
    """Half lie across the whole scene and half down it."""
    boxes = corners(torch.rand(count, 2) * count + 1, 2)
    boxes[::2, 0::2] = boxes[1::2, 1::2] = torch.tensor([0.0, count])
    return boxes


ARRANGEMENTS = {
    "sparse": _scattered,
    "clustered": _clustered,
    "few objects": lambda count: _clustered(count, clusters=20),
    "dense": lambda count: corners(100 + 1000 * torch.rand(count, 2), 10 + 90 * torch.rand(count, 2)),
    "mixed sizes": lambda count: corners(500 + 4000 * torch.rand(count, 2), 2 ** (10 * torch.rand(count, 1))),
    "identical": lambda count: _scattered(1).repeat(count, 1),
    "disjoint": _disjoint,
    "giant among tiny": _giant,
    "thin strips": _strips,
}


@cache
def priors(count=SSD_PRIORS):
    """SSD300's priors: an even selection for fewer, and slightly shifted copies for more."""
    ssd = PriorLayout().generate()
    copies = torch.cat([ssd + torch.tensor([0.002, 0.001, 0, 0]) * copy for copy in range(-(-count // len(ssd)))])
    return copies[torch.linspace(0, len(copies) - 1, count).round().long()]


def truths(batch, most, classes=20, identical=False):
    """Padded boxes and labels in 0..1, with 1 to `most` truths an image."""
    seed()
    sizes = 0.05 + 0.45 * torch.rand(batch, most, 2)
    boxes = corners(sizes / 2 + (1 - sizes) * torch.rand(batch, most, 2), sizes)
    labels = torch.randint(classes, (batch, most))
    if identical:
        return boxes[:, :1].repeat(1, most, 1), labels
    padding = torch.arange(most) > torch.randint(most, (batch, 1))
    return boxes.masked_fill(padding[..., None], 0), labels.masked_fill(padding, -1)


def real_data(name):
    if "FASTDET_TEST_DATA" not in os.environ:
        pytest.skip("FASTDET_TEST_DATA is not set")
    return Path(os.environ["FASTDET_TEST_DATA"], name)
