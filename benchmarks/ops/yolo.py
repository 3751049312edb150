from functools import partial

import torch

from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation, compiled
from benchmarks.inputs import truths
from benchmarks.ops.detection import detector, openvino_multiclass_nms
from fastdet import ops
from fastdet.ops.yolo import reference


def yolo_targets_inputs(batch, classes=20, grid_size=7):
    return *truths(batch, 8, classes), classes, grid_size


def yolo_loss_inputs(batch, classes=20, grid_size=7):
    targets = ops.yolo_targets(*yolo_targets_inputs(batch, classes, grid_size))
    return torch.rand_like(targets), targets, classes


def yolo_detect_inputs(batch, classes=20, grid_size=7):
    """The targets plus noise, as a trained network would predict."""
    noise, targets, _ = yolo_loss_inputs(batch, classes, grid_size)
    predictions = 0.8 * targets + 0.2 * noise**2
    sizes = predictions[..., classes:].unflatten(3, (-1, 5))[..., 3:]
    sizes.copy_((sizes / grid_size + 0.02).sqrt())
    return predictions, classes


def loss_and_gradient(predictions, *others):
    terms = torch.stack(reference.yolo_loss(predictions, *others))
    return terms, reference.yolo_loss_backward(*torch.ones_like(terms), predictions, *others)


def openvino_yolo_detect(predictions, classes, top_k):
    """Decoding in PyTorch, and then OpenVINO's NMS."""
    decode = partial(reference.yolo_candidates, predictions, classes)
    suppress, read = openvino_multiclass_nms(*(own.contiguous() for own in decode()), top_k)
    return Implementation(lambda: (decode(), suppress())[1], read)


def cases(generate):
    return {
        "headline": [Case("batch 64", partial(generate, 64), goal=8)],
        "typical": Case("batch 16", partial(generate, 16)),
        "sweep": [
            Case(f"batch {batch}, {classes:,} classes, grid {size}", partial(generate, batch, classes, size))
            for batch, classes, size in ((1, 1, 1), (128, 20, 7), (8, 1203, 7), (16, 20, 28))
        ],
        "gpu_headline": [Case("batch 64", partial(generate, 64), goal=10, goal_peer="reference")],
    }


BENCHMARKS = [
    Benchmark(
        "yolo_targets",
        compiled=lambda *arguments: compiled(reference.yolo_targets, *arguments, 2),
        **cases(yolo_targets_inputs),
    ),
    Benchmark(
        "yolo_loss",
        differentiable=1,
        compiled=lambda *arguments: compiled(loss_and_gradient, *arguments, 5.0, 0.5),
        **cases(yolo_loss_inputs),
    ),
    detector("yolo_detect", cpu_peers={"OpenVINO": openvino_yolo_detect}, **cases(yolo_detect_inputs)),
]
