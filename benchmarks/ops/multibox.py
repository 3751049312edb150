from functools import partial
from types import SimpleNamespace

import torch
from torchvision.models.detection.ssd import SSD

from benchmarks import inputs
from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import with_backward
from benchmarks.inputs import SSD_PRIORS, SSD_SIZES, truths
from benchmarks.ops.matching import torchvision_match, torchvision_targets
from benchmarks.peers import CODER, prior_corners


def multibox_loss_inputs(batch, classes, most_truths=8, prior_count=SSD_PRIORS):
    boxes, labels = truths(batch, most_truths, classes)
    outputs = torch.randn(batch, prior_count, 4), torch.randn(batch, prior_count, classes + 1)
    return *outputs, inputs.priors(prior_count), boxes, labels


def torchvision_multibox_loss(offsets, logits, priors, boxes, labels):
    """Matching, the loss and its gradients."""
    model = SimpleNamespace(box_coder=CODER, neg_to_pos_ratio=3.0)
    targets, anchors = torchvision_targets(boxes, labels), prior_corners(priors)

    def loss(offsets, logits):
        outputs = {"bbox_regression": offsets, "cls_logits": logits}
        terms = SSD.compute_loss(model, targets, outputs, [anchors] * len(targets), torchvision_match(targets, anchors))
        return terms["bbox_regression"], terms["classification"]

    return with_backward(loss, offsets, logits)


def in_classes(batch, classes, **settings):
    return Case(f"batch {batch}, {classes:,} classes", partial(multibox_loss_inputs, batch, classes), **settings)


HALF_THE_LOGITS = 32 * SSD_PRIORS * 81 * 4 / 2

BENCHMARKS = [
    Benchmark(
        "multibox_loss",
        differentiable=2,
        peers={"torchvision": torchvision_multibox_loss},
        headline=[in_classes(32, 20, goal=12), in_classes(32, 80, goal=5)],
        typical=Case("batch 8", partial(multibox_loss_inputs, 8, 20)),
        sweep=[
            *(
                Case(label, partial(multibox_loss_inputs, batch, 20, prior_count=priors), ties=priors < 1000)
                for label, batch, priors in SSD_SIZES
            ),
            *(in_classes(2, classes) for classes in (1, 3, 80, 1203)),
        ],
        memory=[in_classes(32, 80, most_bytes=HALF_THE_LOGITS, warm_up=partial(multibox_loss_inputs, 2, 80))],
        gpu_headline=[in_classes(32, 20, goal=30, goal_peer="torchvision")],
        gpu_others=[in_classes(1, 20), in_classes(32, 80), in_classes(4, 1203)],
    )
]
