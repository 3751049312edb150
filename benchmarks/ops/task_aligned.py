from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fastdet
from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation, with_backward
from benchmarks.inputs import corners

STRIDES = (8, 16, 32)
GAINS = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)
ONE_TO_ONE = {"top_k": 7, "second_top_k": 1}
# YOLO26's two losses at the start of training.
SHARES = (0.8, 0.2)
# How many truths an image has, and their sides in pixels.
ORDINARY, DENSE, PACKED = ((4, 60), (16, 400)), ((100, 600), (6, 40)), ((5000, 5000), (6, 40))


def grid(height, width):
    """The centres of a YOLO head's cells, and their strides."""
    levels = [torch.cartesian_prod(*(torch.arange(side // stride) for side in (height, width))) for stride in STRIDES]
    strides = torch.cat(
        [torch.full((len(cells),), float(stride)) for cells, stride in zip(levels, STRIDES, strict=True)]
    )
    return (torch.cat(levels).flip(1) + 0.5) * strides[:, None], strides


def truths(batch, crowd, classes, height, width):
    (fewest, most), (shortest, longest) = crowd
    image = torch.tensor([width, height])
    scales = shortest * (longest / shortest) ** torch.rand(batch, most, 1)
    sizes = torch.minimum(scales * (0.7 + 0.6 * torch.rand(batch, most, 2)), 0.9 * image)
    boxes = corners(sizes / 2 + torch.rand(batch, most, 2) * (image - sizes), sizes)
    is_padding = torch.arange(most) >= torch.linspace(fewest, most, batch)[torch.randperm(batch), None].round()
    return boxes, torch.randint(classes, (batch, most)).masked_fill(is_padding, -1)


def head_outputs(batch, points, classes, bins):
    """Channels first. Boxes are of many sizes, so that most truths have good candidates, and scores are low."""
    reach = 0.5 * 12 ** torch.rand(batch, 1, 1, points)
    noise = torch.randn(batch, 4, bins, points)
    sides = reach * (1 + 0.2 * noise) if bins == 1 else noise - (torch.arange(bins)[:, None] - reach).abs()
    return sides.flatten(1, 2), 1.5 * torch.randn(batch, classes, points) - 6


def loss_inputs(batch, crowd, classes=80, side=640, bins=16, heads=1):
    points, strides = grid(side, side)
    outputs = [output for _ in range(heads) for output in head_outputs(batch, len(points), classes, bins)]
    return *outputs, points, strides, *truths(batch, crowd, classes, side, side)


def channels_last_inputs(*sizes):
    distances, logits, *constants = loss_inputs(*sizes)
    return distances.mT.contiguous(), logits.mT.contiguous(), *constants


def assignment_inputs(batch, crowd):
    distances, logits, points, strides, boxes, labels = loss_inputs(batch, crowd, bins=1)
    sides = distances.mT * strides[:, None]
    predicted = torch.cat([points - sides[..., :2], points + sides[..., 2:]], dim=2)
    return logits.sigmoid().mT.contiguous(), predicted, points, boxes, labels


def yolo11_loss(distances, logits, *constants, **options):
    box, classification, distance = fastdet.ops.task_aligned_loss(distances.mT, logits.mT, *constants, **options)
    return GAINS.box * box, GAINS.cls * classification, GAINS.dfl * distance


def yolo26_loss(*arguments, image_size=(640, 640)):
    many = yolo11_loss(*arguments[:2], *arguments[4:], image_size=image_size)
    one = yolo11_loss(*arguments[2:], image_size=image_size, **ONE_TO_ONE)
    return tuple(SHARES[0] * first + SHARES[1] * second for first, second in zip(many, one, strict=True))


def ultralytics_module(name):
    return pytest.importorskip(f"ultralytics.{name}")


def ultralytics_criterion(distances, logits, boxes, labels, image_size, class_weights=None, **rule):
    """Its loss for outputs like these, as a function of both that gives the three terms with their gains."""
    model = torch.nn.Linear(1, 1, device=logits.device)
    model.args, model.class_weights = GAINS, class_weights
    head = SimpleNamespace(stride=torch.tensor(STRIDES).float(), nc=logits.shape[1], reg_max=distances.shape[1] // 4)
    model.model = [head]
    criterion = ultralytics_module("utils.loss").v8DetectionLoss(model, rule.get("top_k", 10), rule.get("second_top_k"))
    height, width = image_size
    features = [logits.new_empty(len(logits), 0, height // stride, width // stride) for stride in STRIDES]
    images, columns = (labels >= 0).nonzero().unbind(1)
    low, high = (boxes[images, columns] / boxes.new_tensor([width, height] * 2)).chunk(2, dim=1)
    centred = torch.cat([(low + high) / 2, high - low], dim=1)
    batch = {"batch_idx": images.float(), "cls": labels[images, columns, None].float(), "bboxes": centred}

    def loss(distances, logits):
        return criterion({"boxes": distances, "scores": logits, "feats": features}, batch)[0] / len(logits)

    return loss


def ultralytics_yolo11(distances, logits, points, strides, boxes, labels):
    loss = ultralytics_criterion(distances, logits, boxes, labels, (640, 640))
    return with_backward(lambda *outputs: loss(*outputs).unbind(), distances, logits)


def ultralytics_yolo26(*arguments):
    many, one = (ultralytics_criterion(*arguments[:2], *arguments[6:], (640, 640), **rule) for rule in ({}, ONE_TO_ONE))
    return with_backward(lambda *x: (SHARES[0] * many(*x[:2]) + SHARES[1] * one(*x[2:])).unbind(), *arguments[:4])


def ultralytics_assignment(scores, predicted, points, boxes, labels, top_k=10, second_top_k=None, **rule):
    settings = {"alpha": 0.5, "beta": 6.0, "stride": list(STRIDES), "topk2": second_top_k} | rule
    assigner = ultralytics_module("utils.tal").TaskAlignedAssigner(top_k, scores.shape[2], **settings)
    is_truth = (labels >= 0)[..., None]
    padded = labels.clamp(min=0)[..., None].to(boxes.dtype), boxes * is_truth, is_truth.to(boxes.dtype)
    return Implementation(partial(assigner, scores, predicted, points, *padded), lambda found: (found[2].sum(2),))


def cases(model, generate, goals=(None, None), **settings):
    labels = (f"{model}, batch 16, 4 to 60 truths", f"{model}, batch 16, 100 to 600 small truths")
    return [
        Case(label, partial(generate, 16, crowd), goal=goal, **settings)
        for label, crowd, goal in zip(labels, (ORDINARY, DENSE), goals, strict=True)
    ]


def loss_benchmark(model, generate, function, peer, differentiable, **others):
    return Benchmark(
        "task_aligned_loss",
        function=function,
        differentiable=differentiable,
        peers={"Ultralytics": peer},
        ragged=True,
        headline=cases(model, generate, (8, 100)),
        memory=cases(model, generate, most_bytes=20e6, warm_up=partial(generate, 2, ORDINARY, side=160)),
        gpu_headline=cases(model, generate, (10, 30), goal_peer="Ultralytics"),
        **others,
    )


SHAPES = {
    "batch 1 at 64": partial(loss_inputs, 1, ((3, 3), (16, 40)), side=64),
    "batch 1": partial(loss_inputs, 1, ((30, 30), ORDINARY[1])),
    "batch 2, 1 class": partial(loss_inputs, 2, ORDINARY, classes=1),
    "batch 2, 1,203 classes": partial(loss_inputs, 2, ORDINARY, classes=1203),
    "batch 2 at 2,048": partial(loss_inputs, 2, ORDINARY, side=2048),
}

BENCHMARKS = [
    loss_benchmark(
        "YOLO11",
        loss_inputs,
        yolo11_loss,
        ultralytics_yolo11,
        differentiable=2,
        sweep=[
            *(Case(label, generate) for label, generate in SHAPES.items()),
            Case("batch 1 at 320, 5,000 truths", partial(loss_inputs, 1, PACKED, side=320)),
        ],
    ),
    loss_benchmark("YOLO26", partial(loss_inputs, bins=1, heads=2), yolo26_loss, ultralytics_yolo26, differentiable=4),
    Benchmark(
        "task_aligned_loss",
        differentiable=2,
        headline=[],
        typical=Case("batch 4", partial(channels_last_inputs, 4, ORDINARY)),
    ),
    Benchmark(
        "assign_task_aligned",
        peers={"Ultralytics": ultralytics_assignment},
        # Which points with a target of 0 the peer counts as positive depends on the order of ties.
        read=lambda found: (found.targets,),
        ragged=True,
        headline=cases("YOLO11", assignment_inputs),
        typical=Case("batch 4", partial(assignment_inputs, 4, ORDINARY)),
        gpu_others=cases("YOLO11", assignment_inputs),
    ),
]
