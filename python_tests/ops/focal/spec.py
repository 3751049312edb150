import torch
from torch.nn.functional import one_hot
from torchvision.ops import sigmoid_focal_loss

from python_tests.ops.specs import Spec, call
from python_tests.ops.support import INF, NAN


def example(size):
    return call(3 * torch.randn(size.batch, size.rows, size.classes), torch.randint(-2, size.classes, size[:2]))


def random(case):
    batch, rows, classes = case.size(3), case.size(case.largest // 2), case.size(70)
    logits = case.spoil(torch.randn(batch, rows, classes) * case.choice([1, 30]), (NAN, INF, -INF, 0.0, 1e4, -1e4))
    settings = {"alpha": case.choice([0.25, -1, 0.9]), "gamma": case.choice([2, 0, 0.5, 5])}
    return call(logits, torch.randint(-2, classes, (batch, rows)), **settings)


def by_torchvision(logits, classes, **settings):
    targets = one_hot(classes + 2, logits.shape[2] + 2)[..., 2:].to(logits.dtype)
    return (sigmoid_focal_loss(logits, targets, **settings).sum(2) * (classes != -2)).sum(1)


def dense_example(size):
    shape = size.batch, size.rows, size.classes
    return call(3 * torch.randn(shape), torch.rand(shape), reduction="sum")


def dense_random(case):
    (logits, _), settings = random(case)
    targets = case.spoil(torch.rand(logits.shape), (NAN, 0.0, 1.0))
    return call(logits, targets, **settings, reduction=case.choice(["none", "mean", "sum"]))


SPECS = {
    "sigmoid_focal_loss": Spec(
        dense_example,
        dense_random,
        sigmoid_focal_loss,
        differentiable=2,
        scripts=True,
        any_shape={"inputs": "targets"},
        bad_values=[("alpha", -0.5, ValueError), ("gamma", -1, ValueError), ("reduction", "max", ValueError)],
    ),
    "focal_loss": Spec(
        example,
        random,
        by_torchvision,
        differentiable=1,
        free_axes={"logits": [2]},
        bad_values=[
            ("alpha", 1.5, ValueError),
            ("gamma", -1, ValueError),
            ("classes", torch.full((2, 70), 3), ValueError),
            ("classes", torch.full((2, 70), -3), ValueError),
        ],
    ),
}
