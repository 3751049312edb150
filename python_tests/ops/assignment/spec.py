import math

import pytest
import torch

from python_tests.ops.specs import Spec, call
from python_tests.ops.support import INF, NAN, random_boxes, random_truths


def scipy_rows(cost, columns):
    """Each column's row, with only these columns taking part."""
    linear_sum_assignment = pytest.importorskip("scipy.optimize").linear_sum_assignment
    rows = torch.full((cost.shape[1],), -1)
    chosen_rows, places = map(torch.as_tensor, linear_sum_assignment(cost[:, columns]))
    rows[columns[places]] = chosen_rows
    return rows


def assignment_example(size):
    return call(torch.randn(size.batch, size.rows, size.truths), torch.randint(size.truths + 1, (size.batch,)).clamp(3))


def random_assignment(case):
    sides = [case.size(), case.size(round(case.largest**0.5))]
    shape = case.size(3), *(sides if case.random() < 0.6 else sides[::-1])
    cost = torch.randn(shape) + case.choice([0, 5]) * torch.randn(*shape[:2], 1)
    cost = case.spoil(cost).masked_fill(torch.rand(shape) < case.choice([0, 0, 0.9]), INF)
    return call(cost, case.choice([None, torch.randint(-1, shape[2] + 3, shape[:1])]))


def assignment_oracle(cost, counts):
    columns = torch.arange(cost.shape[2])
    return torch.stack([scipy_rows(matrix, columns[:count]) for matrix, count in zip(cost, counts, strict=True)])


def matching_example(size):
    outputs = 2 * torch.randn(size.batch, size.rows, size.classes), random_boxes(size.batch, size.rows)
    return call(*outputs, *random_truths(size.batch, size.truths, size.classes))


def random_matching(case):
    """With no ties, which rounding would break."""

    def spoil(values, special=(NAN, INF, -INF)):
        special = torch.tensor(special)[torch.randint(len(special), values.shape)]
        return values.double().where(torch.rand(values.shape) >= case.choice([0, 0, 0.003, 0.1]), special)

    batch, classes = case.size(2), case.size(40)
    queries, truths = case.sample([case.size(case.largest // 2), case.size(round(case.largest**0.5))], 2)
    shape = *case.choice([(), (2,), (1, 2)]), batch, queries
    return call(
        spoil(4 * torch.randn(*shape, classes), (NAN, INF, -INF, 1e4, -1e4)),
        spoil(random_boxes(*shape)),
        spoil(random_boxes(batch, truths)),
        torch.randint(-1, classes, (batch, truths)),
        fmt=case.choice(["xyxy", "cxcywh"]),
        class_cost=case.choice(["focal", "softmax"]),
        class_weight=3 * case.random(),
        l1_weight=5 * case.random(),
        alpha=case.random(),
        gamma=case.choice([2, 0, 1.5]),
    )


def pair_cost(logit, a, b):
    """Under the default settings."""
    p = 1 / (1 + math.exp(-logit))
    focal = 0.75 * p**2 * math.log(1 - p + 1e-8) - 0.25 * (1 - p) ** 2 * math.log(p + 1e-8)
    l1, intersection, hull = 0, 1, 1
    for (low_a, high_a), (low_b, high_b) in ((a[0::2], b[0::2]), (a[1::2], b[1::2])):
        l1 += abs(low_a + high_a - low_b - high_b) / 2 + abs(high_a - low_a - high_b + low_b)
        intersection *= max(min(high_a, high_b) - max(low_a, low_b), 0)
        hull *= max(high_a, high_b) - min(low_a, low_b)
    union = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - intersection
    return 2 * focal + 5 * l1 - 2 * (intersection / union - (hull - union) / hull)


def matching_oracle(*tensors):
    def one_image(logits, predicted, boxes, labels):
        truths = list(zip(boxes.tolist(), labels.tolist(), strict=True))
        queries = zip(logits.tolist(), predicted.tolist(), strict=True)
        cost = [[pair_cost(row[label], box, truth) for truth, label in truths] for row, box in queries]
        return scipy_rows(torch.tensor(cost, dtype=torch.float64), (labels >= 0).nonzero()[:, 0])

    return torch.stack([one_image(*image) for image in zip(*tensors, strict=True)])


SPECS = {
    "linear_assignment": Spec(
        assignment_example, random_assignment, assignment_oracle, exact=True, free_axes={"cost": [1, 2]}
    ),
    "match_queries": Spec(
        matching_example,
        random_matching,
        matching_oracle,
        free_axes={"logits": [2]},
        bad_values=[
            ("fmt", "xywh", ValueError),
            ("class_cost", "sigmoid", ValueError),
            ("class_weight", -1, ValueError),
            ("l1_weight", INF, ValueError),
            ("giou_weight", NAN, ValueError),
            ("alpha", 1.5, ValueError),
            ("gamma", -1, ValueError),
            ("labels", torch.full((2, 5), 3), ValueError),
        ],
    ),
}
