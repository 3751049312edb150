"""Seeded inputs for the benchmarks, on the CPU. Each function returns an operator's positional arguments."""

import math
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastdet import ops
from fastdet.models.priors import PriorLayout

SEED = int(os.environ.get("FASTDET_BENCH_SEED", "0"))
SSD_PRIORS = 8732
BOXES_PER_CLUSTER = 20


def _seeded():
    torch.manual_seed(SEED)


def _corners(centres, sizes):
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def _scattered(count):
    """Boxes of 10 to 60 pixels, 400 to the megapixel."""
    return _corners(100 + torch.rand(count, 2) * 50 * math.sqrt(count), 10 + 50 * torch.rand(count, 2))


def _clustered(count, clusters=None):
    """A detector's proposals: each object's box many times, with edges that are off by about 8% of its size."""
    objects = _scattered(clusters or max(count // BOXES_PER_CLUSTER, 1))
    boxes = objects[torch.randint(len(objects), (count,))]
    return boxes + 0.08 * torch.randn(count, 4) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)


def _disjoint(count):
    side = math.isqrt(count) + 1
    return _corners(2.0 * torch.stack([torch.arange(count) % side, torch.arange(count) // side], dim=1) + 1, 1)


def _giant(count):
    boxes = _scattered(count)
    boxes[0] = torch.tensor([0, 0, 1e6, 1e6])
    return boxes


def _strips(count):
    """Half lie across the whole scene and half down it."""
    boxes = _corners(torch.rand(count, 2) * count + 1, 2)
    boxes[::2, 0::2] = boxes[1::2, 1::2] = torch.tensor([0.0, count])
    return boxes


LAYOUTS = {
    "sparse": _scattered,
    "clustered": _clustered,
    "few objects": lambda count: _clustered(count, clusters=20),
    "dense": lambda count: _corners(100 + 1000 * torch.rand(count, 2), 10 + 90 * torch.rand(count, 2)),
    "mixed sizes": lambda count: _corners(500 + 4000 * torch.rand(count, 2), 2 ** (10 * torch.rand(count, 1))),
    "identical": lambda count: _scattered(1).repeat(count, 1),
    "disjoint": _disjoint,
    "giant among tiny": _giant,
    "thin strips": _strips,
}


def nms(count, layout="clustered", iou_threshold=0.5, equal_scores=False):
    """Scores are distinct unless all are equal, because peers order ties differently."""
    _seeded()
    scores = torch.full((count,), 0.5) if equal_scores else (torch.randperm(count) + 0.5) / count
    return LAYOUTS[layout](count), scores, iou_threshold


def batched_nms(count, classes, layout="clustered"):
    boxes, scores, iou_threshold = nms(count, layout)
    return boxes, scores, torch.randint(classes, (count,)), iou_threshold


def box_iou(rows, columns):
    _seeded()
    return tuple(_corners(torch.rand(count, 2), 0.05 + 0.4 * torch.rand(count, 2)) for count in (rows, columns))


@cache
def priors(count=SSD_PRIORS):
    """SSD300's priors: an even selection for fewer, and slightly shifted copies for more."""
    ssd = PriorLayout().generate()
    copies = torch.cat([ssd + torch.tensor([0.002, 0.001, 0, 0]) * copy for copy in range(-(-count // len(ssd)))])
    return copies[torch.linspace(0, len(copies) - 1, count).round().long()]


def truths(batch, most, classes=20, identical=False):
    """Padded boxes and labels in 0..1, with 1 to `most` truths an image."""
    _seeded()
    sizes = 0.05 + 0.45 * torch.rand(batch, most, 2)
    boxes = _corners(sizes / 2 + (1 - sizes) * torch.rand(batch, most, 2), sizes)
    labels = torch.randint(classes, (batch, most))
    if identical:
        return boxes[:, :1].repeat(1, most, 1), labels
    padding = torch.arange(most) > torch.randint(most, (batch, 1))
    return boxes.masked_fill(padding[..., None], 0), labels.masked_fill(padding, -1)


def match_priors(batch, most_truths, prior_count=SSD_PRIORS, identical=False):
    return priors(prior_count), *truths(batch, most_truths, identical=identical)


def mine_hard_negatives(batch, prior_count=SSD_PRIORS, positive_share=0.01, equal_losses=False):
    _seeded()
    loss = torch.ones(batch, prior_count) if equal_losses else torch.empty(batch, prior_count).exponential_()
    positive = torch.rand(batch, prior_count) < positive_share
    positive[:, 0] = True  # torchvision mines nothing in an image without one
    return loss, positive


def decode_boxes(batch, prior_count=SSD_PRIORS):
    _seeded()
    return torch.randn(batch, prior_count, 4), priors(prior_count)


def encode_boxes(batch, prior_count=SSD_PRIORS):
    return ops.decode_boxes(*decode_boxes(batch, prior_count)), priors(prior_count)


def multibox_loss(batch, classes, most_truths=8, prior_count=SSD_PRIORS):
    boxes, labels = truths(batch, most_truths, classes)
    outputs = torch.randn(batch, prior_count, 4), torch.randn(batch, prior_count, classes + 1)
    return *outputs, priors(prior_count), boxes, labels


def ssd_detect(batch, classes, trained=True, prior_count=SSD_PRIORS):
    """Untrained outputs are noise. Trained ones favour the background, but point at a truth where they overlap it."""
    offsets, logits, all_priors, boxes, labels = multibox_loss(batch, classes, prior_count=prior_count)
    if not trained:
        return offsets, logits / 2, all_priors
    overlaps, nearest = ops.box_iou(_corners(all_priors[:, :2], all_priors[:, 2:]), boxes).max(2)
    near = (overlaps > 0.3)[..., None]
    logits[..., 0] += 5.5 + math.log(classes)
    logits.scatter_add_(2, labels.gather(1, nearest).clamp(min=0)[..., None] + 1, near * 16 * overlaps[..., None])
    aims = ops.encode_boxes(boxes.gather(1, nearest[..., None].expand(-1, -1, 4)), all_priors)
    return aims.where(near, 0) + 0.4 * offsets, logits, all_priors


def real_data(name):
    if "FASTDET_TEST_DATA" not in os.environ:
        pytest.skip("FASTDET_TEST_DATA is not set")
    return Path(os.environ["FASTDET_TEST_DATA"], name)


def real_ssd_heads():
    """The outputs of an SSD300 trained on blood cells, for 8 crowded images, in float32."""
    heads = load_file(real_data("ssd_heads.safetensors"))
    return heads["offsets"].float(), heads["logits"].float(), heads["priors"]


def multiclass_nms(batch, rows, classes, candidates=1300, layout="clustered", equal_scores=False):
    """About `candidates` row-class pairs an image pass the default score threshold."""
    _seeded()
    boxes = torch.stack([LAYOUTS[layout](rows) for _ in range(batch)])
    passing = torch.rand(batch, rows, classes) < candidates / (rows * classes)
    noise = torch.rand(batch, rows, classes)
    return boxes, torch.where(passing, 0.5 if equal_scores else 0.011 + 0.98 * noise**2, 0.009 * noise)


def yolo_targets(batch, classes=20, grid_size=7):
    return *truths(batch, 8, classes), classes, grid_size


def yolo_loss(batch, classes=20, grid_size=7):
    targets = ops.yolo_targets(*yolo_targets(batch, classes, grid_size))
    return torch.rand_like(targets), targets, classes


def yolo_detect(batch, classes=20, grid_size=7):
    """The targets plus noise, as a trained network would predict."""
    noise, targets, _ = yolo_loss(batch, classes, grid_size)
    predictions = 0.8 * targets + 0.2 * noise**2
    sizes = predictions[..., classes:].unflatten(3, (-1, 5))[..., 3:]
    sizes.copy_((sizes / grid_size + 0.02).sqrt())
    return predictions, classes
