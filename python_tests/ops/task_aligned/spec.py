import math

import torch

from python_tests.ops.specs import Spec, call
from python_tests.ops.support import NAN, random_boxes, random_truths
from python_tests.ops.task_aligned import oracle

IMAGE_SIDE = 64


def scattered_points(count, dtype=torch.float32):
    """Row by row, as in a grid, but anywhere within their cells."""
    columns = max(math.isqrt(count), 1)
    cells = torch.stack([torch.arange(count) % columns, torch.arange(count) // columns], dim=1)
    return (cells + torch.rand(count, 2, dtype=dtype)) * (IMAGE_SIDE / columns)


def boxes_around(points, batch):
    sides = 2 + 12 * torch.rand(batch, len(points), 4, dtype=points.dtype)
    return torch.cat([points - sides[..., :2], points + sides[..., 2:]], dim=2)


def truths(batch, count, classes):
    return random_boxes(batch, count, largest=0.7) * IMAGE_SIDE, random_truths(batch, count, classes)[1]


def assignment_example(size):
    points = scattered_points(size.rows)
    outputs = torch.rand(size.batch, size.rows, size.classes), boxes_around(points, size.batch)
    return call(*outputs, points, *truths(size.batch, size.truths, size.classes), top_k=5, second_top_k=3)


def loss_example(size):
    outputs = torch.randn(size.batch, size.rows, 4 * 5), 2 * torch.randn(size.batch, size.rows, size.classes)
    anchors = scattered_points(size.rows), 4 + 4 * torch.rand(size.rows)
    weights = 0.5 + torch.rand(size.classes)
    return call(*outputs, *anchors, *truths(size.batch, size.truths, size.classes), class_weights=weights)


def random_scene(case):
    """The batch, the classes, points before and after spoiling, the truths, and a rule."""
    batch, classes = case.size(3), case.size(40)
    points = scattered_points(case.size(case.largest // 2), case.dtype)
    if case.random() < 0.3:
        points = points[torch.randperm(len(points))]
    count = case.size(case.largest // 50)
    boxes = case.spoil(random_boxes(batch, count, largest=case.choice([0.2, 0.9]), dtype=case.dtype)) * IMAGE_SIDE
    min_side = case.choice([0, 16, 30])
    rule = {
        "top_k": case.size(80),
        "second_top_k": case.choice([None, 1, case.size(80)]),
        "alpha": case.choice([0, 0.5, 1]),
        "beta": case.choice([0, 1, 6, 6]),
        "min_side": min_side,
        "enlarge_below": case.choice([None, min_side / 2]),
        "eps": case.choice([1e-9, 1e-3]),
    }
    labels = torch.randint(-1, classes, (batch, count))
    return batch, classes, points, case.spoil(points / IMAGE_SIDE) * IMAGE_SIDE, (boxes, labels), rule


def with_some_nans(case, values):
    """Rounding them into ties would leave the order to the last bit of an arctangent."""
    return values.masked_fill(torch.rand(values.shape) < case.choice([0, 0, 0, 0.001]), NAN)


def random_assignment(case):
    batch, classes, points, spoiled, padded, rule = random_scene(case)
    scores = case.spoil(torch.rand(batch, len(points), classes))
    return call(scores, with_some_nans(case, boxes_around(points, batch)), spoiled, *padded, **rule)


def random_loss(case):
    batch, classes, points, spoiled, padded, rule = random_scene(case)
    bins, count = case.choice([1, 1, 2, 7, 16, 19]), len(points)
    distances = with_some_nans(case, 2 + torch.randn(batch, count, 4 * bins, dtype=case.dtype))
    logits = case.spoil(3 * torch.randn(batch, count, classes), special=(0.0, 1e4, -1e4))
    strides = (1 + torch.rand(count, dtype=case.dtype)) * (3 if bins == 1 else 12 / bins)
    options = {"class_weights": case.choice([None, torch.rand(classes)]), "image_size": case.choice([None, (48, 80)])}
    return call(distances, logits, spoiled, strides, *padded, **options, **rule)


BAD_VALUES = [
    ("labels", torch.full((2, 5), 3), ValueError),
    ("points", torch.ones(70, 4), ValueError),
    ("top_k", 0, ValueError),
    ("top_k", 2.5, TypeError),
    ("second_top_k", 0, ValueError),
    ("alpha", -1, ValueError),
    ("beta", NAN, ValueError),
    ("min_side", None, TypeError),
    ("enlarge_below", 17, ValueError),
    ("eps", 0, ValueError),
]

SPECS = {
    "assign_task_aligned": Spec(
        example=assignment_example,
        random=random_assignment,
        oracle=oracle.assign,
        free_axes={"scores": [2]},
        bad_values=BAD_VALUES,
    ),
    "task_aligned_loss": Spec(
        example=loss_example,
        random=random_loss,
        oracle=oracle.loss,
        differentiable=2,
        bad_values=[
            *BAD_VALUES,
            ("distances", torch.ones(2, 70, 6), ValueError),
            ("distances", torch.ones(2, 70, 0), ValueError),
            ("class_weights", torch.ones(4), ValueError),
            ("image_size", 640, TypeError),
            ("image_size", (640, 0), ValueError),
        ],
    ),
}
