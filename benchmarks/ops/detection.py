import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import torchvision
from safetensors.torch import load_file
from torchvision.models.detection.ssd import SSD

from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation
from benchmarks.inputs import ARRANGEMENTS, SSD_PRIORS, SSD_SIZES, corners, real_data, seed
from benchmarks.ops.multibox import multibox_loss_inputs
from benchmarks.peers import CODER, openvino_model, prior_corners
from fastdet import ops

# torchvision's SSD clips boxes to the image before NMS, and fastdet does not. Within this margin no box is clipped.
MARGIN = 4.0


def ssd_detect_inputs(batch, classes, trained=True, prior_count=SSD_PRIORS):
    """Untrained outputs are noise. Trained ones favour the background, but point at a truth where they overlap it."""
    offsets, logits, all_priors, boxes, labels = multibox_loss_inputs(batch, classes, prior_count=prior_count)
    if not trained:
        return offsets, logits / 2, all_priors
    overlaps, nearest = ops.box_iou(corners(all_priors[:, :2], all_priors[:, 2:]), boxes).max(2)
    near = (overlaps > 0.3)[..., None]
    logits[..., 0] += 5.5 + math.log(classes)
    logits.scatter_add_(2, labels.gather(1, nearest).clamp(min=0)[..., None] + 1, near * 16 * overlaps[..., None])
    aims = ops.encode_boxes(boxes.gather(1, nearest[..., None].expand(-1, -1, 4)), all_priors)
    return aims.where(near, 0) + 0.4 * offsets, logits, all_priors


def real_ssd_heads():
    """The outputs of an SSD300 trained on blood cells, for 8 crowded images, in float32."""
    heads = load_file(real_data("ssd_heads.safetensors"))
    return heads["offsets"].float(), heads["logits"].float(), heads["priors"]


def multiclass_nms_inputs(batch, rows, classes, candidates=1300, arrangement="clustered", equal_scores=False):
    """About `candidates` row-class pairs an image pass the default score threshold."""
    seed()
    boxes = torch.stack([ARRANGEMENTS[arrangement](rows) for _ in range(batch)])
    passing = torch.rand(batch, rows, classes) < candidates / (rows * classes)
    noise = torch.rand(batch, rows, classes)
    return boxes, torch.where(passing, 0.5 if equal_scores else 0.011 + 0.98 * noise**2, 0.009 * noise)


def torchvision_ssd_detect(offsets, logits, priors, top_k=200):
    model = SimpleNamespace(
        box_coder=CODER, score_thresh=0.01, nms_thresh=0.45, topk_candidates=top_k, detections_per_img=200
    )
    outputs = {"bbox_regression": offsets, "cls_logits": logits}
    anchors, shapes = [prior_corners(priors) + MARGIN] * len(logits), [(1 + 2 * MARGIN, 1 + 2 * MARGIN)] * len(logits)
    return Implementation(
        lambda: SSD.postprocess_detections(model, outputs, anchors, shapes),
        lambda images: [found | {"boxes": found["boxes"] - MARGIN, "labels": found["labels"] - 1} for found in images],
    )


def torchvision_multiclass_nms(boxes, scores, top_k=200):
    """One `batched_nms` an image, as YOLO code bases do. It leaves out `top_k`, which would only slow it down."""

    def detect(boxes, scores):
        rows, labels = (scores > 0.01).nonzero().unbind(1)
        boxes, scores = boxes[rows], scores[rows, labels]
        kept = torchvision.ops.batched_nms(boxes, scores, labels, 0.45)[:200]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}

    return Implementation(lambda: [detect(*image) for image in zip(boxes, scores, strict=True)])


def _detections(rows):
    """From rows of label, score and corners."""
    rows = torch.from_numpy(rows)
    rows = rows[rows[:, 1].argsort(descending=True, stable=True)]
    return {"boxes": rows[:, 2:], "scores": rows[:, 1], "labels": rows[:, 0].long()}


def openvino_multiclass_nms(boxes, scores, top_k):
    def build(opset, *inputs):
        thresholds = {"iou_threshold": 0.45, "score_threshold": 0.01}
        node = opset.multiclass_nms(*inputs, **thresholds, nms_top_k=top_k, keep_top_k=200)
        return [node.output(0), node.output(2)]

    def read(rows, counts):
        return [_detections(image[:count]) for image, count in zip(np.split(rows, len(boxes)), counts, strict=True)]

    return openvino_model(build, [boxes.numpy(), scores.mT.contiguous().numpy()], read)


def openvino_ssd_detect(offsets, logits, priors, top_k):
    corners = torch.cat([priors[:, :2] - priors[:, 2:] / 2, priors[:, :2] + priors[:, 2:] / 2], dim=1)
    variances = torch.tensor([0.1, 0.1, 0.2, 0.2]).expand_as(corners)
    settings = {
        "background_label_id": 0,
        "top_k": top_k,
        "keep_top_k": [200],
        "code_type": "caffe.PriorBoxParameter.CENTER_SIZE",
        "nms_threshold": 0.45,
        "confidence_threshold": 0.01,
        "normalized": True,
    }

    def build(opset, offsets, logits):
        scores = opset.reshape(opset.softmax(logits, 2), [0, -1], special_zero=True)
        proposals = opset.constant(torch.stack([corners, variances]).view(1, 2, -1).numpy())
        return [opset.detection_output(offsets, scores, proposals, settings).output(0)]

    def read(rows):
        rows = rows.reshape(-1, 7) - np.float32([0, 1, 0, 0, 0, 0, 0])
        rows = rows[np.cumsum(rows[:, 0] < 0) == 0]  # image -1 ends the list
        return [_detections(rows[rows[:, 0] == image, 1:]) for image in range(len(logits))]

    return openvino_model(build, [offsets.flatten(1).numpy(), logits.numpy()], read)


def ssd(batch, classes, **settings):
    return Case(f"batch {batch}, {classes:,} classes", partial(ssd_detect_inputs, batch, classes), **settings)


def scored(batch, rows, classes, **settings):
    return Case(f"{batch} x {rows:,} x {classes:,}", partial(multiclass_nms_inputs, batch, rows, classes), **settings)


untrained = partial(Case, "batch 32, untrained", partial(ssd_detect_inputs, 32, 20, trained=False))
real = partial(Case, "8 real crowded images", real_ssd_heads)
detector = partial(Benchmark, options={"top_k": 200}, read=ops.Detections.to_dicts)

BENCHMARKS = [
    detector(
        "ssd_detect",
        peers={"torchvision": torchvision_ssd_detect},
        cpu_peers={"OpenVINO": openvino_ssd_detect},
        headline=[ssd(32, 20, goal=10), ssd(32, 80, goal=10), ssd(1, 20, goal=10), untrained(goal=5), real(goal=10)],
        typical=Case("batch 8", partial(ssd_detect_inputs, 8, 20)),
        sweep=[
            *(
                Case(label, partial(ssd_detect_inputs, batch, 20, prior_count=priors))
                for label, batch, priors in SSD_SIZES
            ),
            *(ssd(2, classes) for classes in (1, 3, 80, 1203)),
            Case("batch 2, 80 classes, untrained", partial(ssd_detect_inputs, 2, 80, trained=False)),
            real(),
        ],
        gpu_headline=[ssd(32, 20, goal=100, goal_peer="torchvision")],
        gpu_others=[ssd(1, 20), ssd(32, 80), untrained(), real()],
    ),
    detector(
        "multiclass_nms",
        peers={"torchvision": torchvision_multiclass_nms},
        cpu_peers={"OpenVINO": openvino_multiclass_nms},
        headline=[scored(8, 8400, 80, goal=3)],
        typical=scored(2, 8400, 80),
        sweep=[
            *(scored(2, 8400, classes, options={}) for classes in (1, 3, 80, 1203)),
            *(scored(batch, rows, 80) for batch, rows in ((1, 1), (1, 8400), (128, 1000), (4, 84_000))),
            *(
                Case(f"2 x 5,000 x 4, {kind}", partial(multiclass_nms_inputs, 2, 5000, 4, 5000, kind), options={})
                for kind in ARRANGEMENTS
            ),
            Case(
                "equal scores",
                partial(multiclass_nms_inputs, 2, 2000, 20, 40_000, equal_scores=True),
                ties=True,
                options={},
            ),
        ],
        gpu_others=[
            scored(8, 8400, 80),
            Case(
                "2 x 20,000 x 4, identical",
                partial(multiclass_nms_inputs, 2, 20_000, 4, 80_000, "identical"),
                options={},
            ),
        ],
    ),
]
