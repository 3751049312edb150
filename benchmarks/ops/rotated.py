from functools import partial

import pytest
import torch
import torchvision

import fastdet
from benchmarks import spot_checks
from benchmarks.agreement import PEER_SLACK
from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation
from benchmarks.inputs import seed
from benchmarks.ops.iou import box_iou_inputs
from benchmarks.ops.suppression import NO_REFERENCE, assert_keep_alike, nms_inputs


def turned(boxes, degrees):
    return torch.cat([torchvision.ops.box_convert(boxes, "xyxy", "cxcywh"), degrees[:, None]], dim=1)


def iou_inputs(rows, columns, size=1.0):
    """At size 1, about a fifth of the pairs overlap."""
    scale = torch.tensor([1000, 1000, 1000 * size, 1000 * size, 1])
    return tuple(turned(boxes, 360 * torch.rand(len(boxes))) * scale for boxes in box_iou_inputs(rows, columns))


def rotated_nms_inputs(count, arrangement="clustered", iou_threshold=0.5, classes=None):
    """The angle drifts across the scene, so that the boxes of one object agree on it to some degrees."""
    boxes, scores, _ = nms_inputs(count, arrangement)
    seed()
    boxes = turned(boxes, boxes.sum(1) / 4 + 4 * torch.randn(count))
    return boxes, scores, *([torch.randint(classes, (count,))] if classes else []), iou_threshold


def torchvision_iou(boxes1, boxes2, fmt):
    if not hasattr(torch.ops.torchvision, "box_iou_rotated"):
        pytest.skip("this torchvision has no rotated IoU")
    return Implementation(lambda: torchvision.ops.box_iou(boxes1, boxes2, fmt))


def kept_by_opencvs_rule(boxes, scores, iou_threshold):
    """From fastdet's IoUs, but a box that lies inside another counts as an IoU of 1."""
    areas, alive, kept = boxes[:, 2] * boxes[:, 3], torch.ones(len(boxes), dtype=torch.bool), []
    for row in scores.argsort(descending=True).tolist():
        if alive[row]:
            kept.append(row)
            iou = fastdet.ops.box_iou(boxes[row, None], boxes, fmt="cxcywhr")[0]
            if_nested = areas.minimum(areas[row]) / areas.maximum(areas[row])
            alive &= (iou <= iou_threshold) & (iou < 0.99999 * if_nested)
    return torch.tensor(kept)


def opencv_nms(boxes, scores, iou_threshold):
    """Its rule changes a few boxes in a hundred, so its cases set `ties`, and it is checked against that rule."""
    nms = pytest.importorskip("cv2").dnn.NMSBoxesRotated
    rectangles = [((x, y), (w, h), -degrees) for x, y, w, h, degrees in boxes.tolist()]

    def read(kept):
        kept = torch.as_tensor(kept).long()
        assert_keep_alike(kept, kept_by_opencvs_rule(boxes, scores, iou_threshold), PEER_SLACK)
        return kept

    return Implementation(partial(nms, rectangles, scores.tolist(), 0, iou_threshold), read)


def opencv_batched_nms(boxes, scores, idxs, iou_threshold):
    groups = [(idxs == label).nonzero()[:, 0] for label in idxs.unique()]
    parts = [opencv_nms(boxes[rows], scores[rows], iou_threshold) for rows in groups]
    return Implementation(
        lambda: [part.call() for part in parts],
        lambda kept: torch.cat([rows[part.read(own)] for rows, part, own in zip(groups, parts, kept, strict=True)]),
    )


def ultralytics_nms(boxes, scores, iou_threshold):
    nms = pytest.importorskip("ultralytics.utils.nms").TorchNMS.fast_nms
    overlap = pytest.importorskip("ultralytics.utils.metrics").batch_probiou
    boxes = torch.cat([boxes[:, :4], -boxes[:, 4:].deg2rad()], dim=1)
    return Implementation(lambda: nms(boxes, scores, iou_threshold, iou_func=overlap))


def pairs(rows, columns, size=1.0, **settings):
    label = f"{rows:,} x {columns:,}" + {1.0: "", 0.1: " small", 10.0: " all overlapping"}[size]
    return Case(label, partial(iou_inputs, rows, columns, size), **settings)


def boxes(count, arrangement="clustered", suffix="", **settings):
    too_slow = (*NO_REFERENCE, "OpenCV", "Ultralytics") if count > 5000 else ("compiled reference",)
    generate = partial(rotated_nms_inputs, count, arrangement)
    return Case(f"{count:,} {arrangement}{suffix}", generate, too_slow=too_slow, **settings)


def in_classes(count, classes, **settings):
    generate = partial(rotated_nms_inputs, count, classes=classes)
    return Case(
        f"{count:,} in {classes:,} classes",
        generate,
        too_slow=NO_REFERENCE if count > 5000 else NO_REFERENCE[1:],
        **settings,
    )


NMS = {
    "function": fastdet.ops.nms,
    "check": assert_keep_alike,
    "spot_check": spot_checks.greedy,
    "waits_for_gpu": True,
}
BENCHMARKS = [
    Benchmark(
        "rotated box_iou",
        function=fastdet.ops.box_iou,
        options={"fmt": "cxcywhr"},
        peers={"torchvision": torchvision_iou},
        headline=[pairs(1000, 1000, goal=30, goal_peer="torchvision")],
        typical=pairs(300, 300),
        sweep=[pairs(1, 1), pairs(20_000, 8), pairs(8, 20_000), pairs(1000, 1000, 0.1), pairs(500, 500, 10.0)],
        gpu_headline=[pairs(2000, 2000, goal=3, goal_peer="torchvision")],
        gpu_others=[pairs(2000, 2000, 0.1), pairs(200_000, 16)],
    ),
    Benchmark(
        "rotated nms",
        cpu_peers={"OpenCV": opencv_nms},
        headline=[boxes(5000, goal=100, ties=True), boxes(5000, "sparse", goal=100, ties=True)],
        typical=boxes(1000),
        sweep=[
            boxes(10),
            *(boxes(count, kind) for count in (50_000, 500_000) for kind in ("clustered", "sparse")),
            *(boxes(10_000, kind) for kind in ("dense", "mixed sizes", "giant among tiny", "few objects")),
        ],
        memory=[boxes(500_000, "sparse", most_bytes=100e6, warm_up=partial(rotated_nms_inputs, 2))],
        gpu_others=[boxes(50_000), boxes(50_000, "sparse")],
        **NMS,
    ),
    # Ultralytics approximates the overlap and is not greedy, so its result cannot confirm ours.
    Benchmark(
        "rotated nms",
        peers={"Ultralytics": ultralytics_nms},
        cpu_peers={"OpenCV": opencv_nms},
        headline=[boxes(5000, suffix=", against ProbIoU", goal=100, ties=True)],
        gpu_headline=[boxes(5000, suffix=", against ProbIoU", goal=10, goal_peer="Ultralytics", ties=True)],
        **NMS,
    ),
    Benchmark(
        "rotated batched_nms",
        cpu_peers={"OpenCV": opencv_batched_nms},
        headline=[in_classes(5000, 15, ties=True)],
        typical=in_classes(1000, 15),
        sweep=[in_classes(50_000, 15), in_classes(50_000, 1203)],
        gpu_others=[in_classes(50_000, 15)],
        **NMS | {"function": fastdet.ops.batched_nms},
    ),
]
