from functools import partial
from types import SimpleNamespace

import torch
import torchvision
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.retinanet import RetinaNetClassificationHead, RetinaNetRegressionHead

from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import compiled_peer, eager, with_backward
from benchmarks.inputs import seed
from benchmarks.ops.anchor_matching import DENSE, ORDINARY, SIDE, anchors_and_truths, torchvision_match_image
from fastdet import ops


def initial_logits(*shape):
    """Around the prior of 0.01 that RetinaNet starts from."""
    return torch.randn(shape) - 4.6


def logits_and_classes(batch, anchors, classes):
    seed()
    draw = torch.rand(batch, anchors)
    wanted = torch.randint(classes, (batch, anchors)).where(draw < 0.005, torch.where(draw < 0.01, -2, -1))
    return initial_logits(batch, anchors, classes), wanted


def torchvision_focal_loss(logits, classes, wrap=eager, **settings):
    """It gets its one-hot targets for free, and masks the ignored anchors' sums instead of copying the others."""
    targets = (classes[..., None] == torch.arange(logits.shape[2], device=logits.device)).to(logits.dtype)
    counted = classes != -2
    loss = partial(torchvision.ops.sigmoid_focal_loss, targets=targets, **settings)
    return with_backward(wrap(lambda logits: (loss(logits).sum(2) * counted).sum(1)), logits)


def retinanet_inputs(batch, crowd, side=SIDE):
    anchors, boxes, labels = anchors_and_truths(batch, crowd, side)
    return initial_logits(batch, len(anchors), 91), torch.randn(batch, len(anchors), 4), anchors, boxes, labels


def retinanet_loss(logits, offsets, anchors, boxes, labels):
    matches = ops.match_anchors(anchors, boxes, labels)
    image, anchor = (matches >= 0).nonzero(as_tuple=True)
    truth = matches[image, anchor]
    weights = 1 / (len(boxes) * image.bincount(minlength=len(boxes)).clamp(min=1))
    classification = ops.focal_loss(logits, matches.index_put_((image, anchor), labels[image, truth]))
    priors = torchvision.ops.box_convert(anchors[anchor], "xyxy", "cxcywh")
    errors = offsets[image, anchor] - ops.encode_boxes(boxes[image, truth], priors, (1, 1))
    return (classification * weights).sum(), (errors.abs().sum(1) * weights[image]).sum()


def masked_classification(head, targets, outputs, matches):
    """As `RetinaNetClassificationHead.compute_loss`, without the copies that would break a compiled graph."""
    matches, logits = torch.stack(matches), outputs["cls_logits"]
    labels = torch.stack([target["labels"][own.clamp(min=0)] for target, own in zip(targets, matches, strict=True)])
    wanted = labels.where(matches >= 0, -1)[..., None] == torch.arange(logits.shape[2])
    losses = torchvision.ops.sigmoid_focal_loss(logits, wanted.float()).sum(2) * (matches != head.BETWEEN_THRESHOLDS)
    return (losses.sum(1) / (matches >= 0).sum(1).clamp(min=1)).mean()


def compiled_retinanet_loss(*arguments):
    torch.compiler.reset()
    match = torch.compile(torchvision_match_image, dynamic=True)
    return torchvision_retinanet_loss(*arguments, match, torch.compile(masked_classification, dynamic=False))


def torchvision_retinanet_loss(
    logits,
    offsets,
    anchors,
    boxes,
    labels,
    match=torchvision_match_image,
    classification=RetinaNetClassificationHead.compute_loss,
):
    targets = [{"boxes": own[ids >= 0], "labels": ids[ids >= 0]} for own, ids in zip(boxes, labels, strict=True)]
    head = SimpleNamespace(BETWEEN_THRESHOLDS=-2, box_coder=BoxCoder((1.0, 1.0, 1.0, 1.0)), _loss_type="l1")

    def loss(logits, offsets):
        outputs = {"cls_logits": logits, "bbox_regression": offsets}
        matches = [match(target["boxes"], anchors) for target in targets]
        return (
            classification(head, targets, outputs, matches),
            RetinaNetRegressionHead.compute_loss(head, targets, outputs, [anchors] * len(targets), matches),
        )

    return with_backward(loss, logits, offsets)


def sized(*shape, **settings):
    return Case(" x ".join(f"{size:,}" for size in shape), partial(logits_and_classes, *shape), **settings)


def logits_and_targets(*shape):
    seed()
    return initial_logits(*shape), (torch.rand(shape) < 1e-4).float()


def torchvision_sigmoid_focal_loss(logits, targets, wrap=eager, **settings):
    return with_backward(partial(wrap(torchvision.ops.sigmoid_focal_loss), targets=targets, **settings), logits)


def dense(*shape, note="", **settings):
    return Case(" x ".join(f"{size:,}" for size in shape) + note, partial(logits_and_targets, *shape), **settings)


RETINANET = partial(Case, "RetinaNet's whole loss, up to 16 truths", partial(retinanet_inputs, 2, ORDINARY))
DENSE_RETINANET = partial(Case, "RetinaNet's whole loss, 100 to 600 truths", partial(retinanet_inputs, 2, DENSE))

BENCHMARKS = [
    Benchmark(
        "sigmoid_focal_loss",
        differentiable=1,
        options={"reduction": "sum"},
        peers={"torchvision": torchvision_sigmoid_focal_loss},
        cpu_peers={"compiled torchvision": compiled_peer(torchvision_sigmoid_focal_loss)},
        headline=[dense(2, 120_087, 91, goal=10)],
        typical=dense(2, 8400, 80),
        sweep=[
            *(dense(*shape) for shape in [(1, 1, 1), (1, 300, 91), (1, 8400, 1203)]),
            dense(2, 8400, 80, note=", gamma 1.5", options={"gamma": 1.5, "reduction": "sum"}),
            dense(2, 8400, 80, note=", no reduction", options={}),
        ],
        memory=[dense(2, 120_087, 91, most_bytes=20e6, warm_up=partial(logits_and_targets, 2, 1000, 91))],
        gpu_headline=[dense(2, 120_087, 91)],
    ),
    Benchmark(
        "focal_loss",
        differentiable=1,
        peers={"torchvision": torchvision_focal_loss},
        cpu_peers={"compiled torchvision": compiled_peer(torchvision_focal_loss)},
        headline=[sized(2, 120_087, 91, goal=10)],
        typical=sized(2, 8400, 80),
        sweep=[
            *(sized(*shape) for shape in [(1, 1, 1), (1, 300, 91), (2, 120_087, 1), (2, 120_087, 3), (1, 8400, 1203)]),
            Case("2 x 8,400 x 80, gamma 1.5", partial(logits_and_classes, 2, 8400, 80), options={"gamma": 1.5}),
        ],
        gpu_headline=[sized(2, 120_087, 91)],
    ),
    Benchmark(
        "focal_loss",
        function=retinanet_loss,
        differentiable=2,
        peers={"torchvision": torchvision_retinanet_loss},
        cpu_peers={"compiled torchvision": compiled_retinanet_loss},
        headline=[RETINANET(goal=10), DENSE_RETINANET(goal=100)],
        memory=[DENSE_RETINANET(most_bytes=20e6, warm_up=partial(retinanet_inputs, 2, ORDINARY, 64))],
        gpu_headline=[RETINANET(goal=10), DENSE_RETINANET(goal=30)],
        waits_for_gpu=True,
    ),
]
