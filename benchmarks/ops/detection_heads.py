"""`multiclass_nms` in the post-processing of other libraries' detectors."""

from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection.rpn import RegionProposalNetwork

from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation
from benchmarks.inputs import corners, seed
from fastdet import ops

YOLO = {"fmt": "cxcywh", "iou_threshold": 0.7, "max_candidates": 30_000, "max_detections": 300}
VALIDATION = YOLO | {"score_threshold": 0.001}
PREDICTION = YOLO | {"score_threshold": 0.25, "best_class_only": True}
SIDE, PROPOSALS = 800, 2000
LEVELS = [3 * (-(-SIDE // stride)) ** 2 for stride in (4, 8, 16, 32, 64)]


def yolo_outputs(batch, rows=8400, classes=80, background=-11.0, objects=12):
    """Views of `[B,4+C,N]`. Each object has 30 rows with its box, and the other scores are low but spread widely."""
    seed()
    boxes = torch.cat([640 * torch.rand(batch, rows, 2), 20 + 200 * torch.rand(batch, rows, 2)], dim=2)
    logits = background + 2 * torch.randn(batch, rows, classes)
    for first in range(0, 30 * objects, 30):
        own = slice(first, first + 30)
        boxes[:, own] = boxes[:, first, None] + 0.04 * boxes[:, first, None, 2:].repeat(1, 1, 2) * torch.randn(
            batch, 30, 4
        )
        logits[:, own, first % classes] = 2 * torch.randn(batch, 30)
    raw = torch.cat([boxes, logits.sigmoid()], dim=2)[:, torch.randperm(rows)].mT.contiguous()
    return raw[:, :4].mT, raw[:, 4:].mT


def ultralytics_nms(boxes, scores, score_threshold, best_class_only=False, **_):
    """Without its time limit, past which it leaves images out."""
    suppress = pytest.importorskip("ultralytics.utils.nms").non_max_suppression
    raw = torch.cat([boxes, scores], dim=2).mT.contiguous()
    centred = raw[:, :4].clone()

    def call():
        raw[:, :4] = centred  # it turns them into corners in place
        return suppress(raw, score_threshold, 0.7, multi_label=not best_class_only, max_det=300, max_time_img=1e3)

    def read(images):
        return [{"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()} for rows in images]

    return Implementation(call, read)


def proposals_and_logits(batch):
    """An untrained network's: near its anchors, which are 8 strides wide in three shapes."""
    seed()
    levels = []
    for stride in (4, 8, 16, 32, 64):
        steps = torch.arange(0.0, SIDE, stride)
        centres = torch.cartesian_prod(steps, steps).flip(1).repeat_interleave(3, 0)
        sizes = 8 * stride * torch.tensor([[2, 0.5], [1, 1], [0.5, 2]]).sqrt().repeat(len(steps) ** 2, 1)
        levels.append(corners(centres, sizes) + 0.4 * stride * torch.randn(batch, len(centres), 4))
    return torch.cat(levels, dim=1), torch.randn(batch, sum(LEVELS))


def filter_proposals(proposals, logits):
    """Each level is a class, with boxes of its own."""
    best = [level.topk(min(PROPOSALS, level.shape[1])) for level in logits.split(LEVELS, dim=1)]
    boxes = [
        level.take_along_dim(top.indices[..., None], 1)
        for level, top in zip(proposals.split(LEVELS, 1), best, strict=True)
    ]
    boxes = pad_sequence([level.transpose(0, 1) for level in boxes]).permute(2, 0, 1, 3).clamp(0, SIDE)
    scores = pad_sequence([top.values.T for top in best]).permute(2, 0, 1).sigmoid()
    large = (boxes[..., 2:] - boxes[..., :2] >= 1e-3).all(3)  # which the padding is not
    return ops.multiclass_nms(
        boxes, scores.where(large, -1), score_threshold=0, iou_threshold=0.7, max_detections=PROPOSALS
    )


def without_labels(boxes, scores):
    return [
        {"boxes": own, "scores": best, "labels": torch.zeros(len(own))} for own, best in zip(boxes, scores, strict=True)
    ]


def torchvision_filter_proposals(proposals, logits):
    counts = {"training": PROPOSALS}
    network = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, counts, counts, 0.7)
    call = partial(network.filter_proposals, proposals, logits, [(SIDE, SIDE)] * len(logits), LEVELS)
    return Implementation(call, lambda kept: without_labels(*kept))


def read_proposals(found):
    images = found.to_dicts()
    return without_labels([image["boxes"] for image in images], [image["scores"] for image in images])


validation = partial(Case, "YOLO's validation, 16 x 84 x 8,400", partial(yolo_outputs, 16), options=VALIDATION)
prediction = partial(Case, "YOLO's prediction, 16 x 84 x 8,400", partial(yolo_outputs, 16), options=PREDICTION)

BENCHMARKS = [
    Benchmark(
        "multiclass_nms",
        peers={"Ultralytics": ultralytics_nms},
        read=ops.Detections.to_dicts,
        headline=[validation(goal=300), prediction(goal=3)],
        sweep=[
            Case("YOLO's prediction, 1 image", partial(yolo_outputs, 1), options=PREDICTION),
            Case("YOLO's prediction, 1,203 classes", partial(yolo_outputs, 1, classes=1203), options=PREDICTION),
            Case("YOLO's validation, 84,000 rows", partial(yolo_outputs, 2, 84_000), options=VALIDATION),
            Case(
                "YOLO's validation, untrained", partial(yolo_outputs, 2, background=-5.0, objects=0), options=VALIDATION
            ),
        ],
        gpu_headline=[validation(goal=30), prediction()],
    ),
    Benchmark(
        "multiclass_nms",
        function=filter_proposals,
        peers={"torchvision": torchvision_filter_proposals},
        read=read_proposals,
        headline=[Case("Faster R-CNN's proposals, 2 images at 800", partial(proposals_and_logits, 2), goal=10)],
    ),
]
