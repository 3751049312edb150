"""Inputs for the operator tests, and a way to run them on any backend."""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

import fastdet

NAN, INF = float("nan"), float("inf")


@dataclass
class BackendOps:
    """`fastdet.ops` on one backend. Tensors move to its device, and results come back to the CPU."""

    name: str
    device: str = "cpu"
    slow: bool = False

    def size(self, usual, when_slow):
        return when_slow if self.slow else usual

    def __getattr__(self, operator):
        function = getattr(fastdet.ops, operator)

        def call(*arguments, **options):
            with fastdet.use_backend(self.name):
                arguments, options = tree_map_only(torch.Tensor, lambda x: x.to(self.device), (arguments, options))
                result = function(*arguments, **options)
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

        return call


reference = BackendOps("reference")


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def to_priors(corners):
    return torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], dim=1)


def random_boxes(*shape, largest=0.3, dtype=torch.float32):
    low = torch.rand(*shape, 2, dtype=dtype) * (1 - largest)
    return torch.cat([low, low + (0.1 + 0.9 * torch.rand(*shape, 2, dtype=dtype)) * largest], dim=-1)


def clustered_boxes(count, clusters, largest=0.1, dtype=torch.float32):
    centres = random_boxes(clusters, largest=largest, dtype=dtype)[torch.randint(clusters, (count,))]
    return centres + torch.randn(count, 4, dtype=dtype) * (centres[:, 2:] - centres[:, :2]).repeat(1, 2) * 0.12


def disjoint_boxes(count):
    low = torch.stack([torch.arange(count) % 1000, torch.arange(count) // 1000], dim=1) * 2.0
    return torch.cat([low, low + 1], dim=1)


def odd_boxes(dtype):
    """Every finite box whose sides are ordinary, empty, inverted, tiny, vast or past overflow."""
    most = torch.finfo(dtype).max
    sides = [(0, 1), (0.25, 1), (5, 6), (1, 1), (1, 0), (1, -9), (0, 1e-30), (0, 1e30), (-most, most), (most, -most)]
    return torch.tensor([[x[0], y[0], x[1], y[1]] for x in sides for y in sides], dtype=dtype)


def random_priors(count, dtype=torch.float32):
    return to_priors(random_boxes(count, dtype=dtype))


def random_truths(batch, count, classes, dtype=torch.float32):
    """Truths with about a quarter of padding, in any position."""
    labels = torch.randint(max(classes, 1), (batch, count)).clamp(max=classes - 1)
    labels = labels.masked_fill(torch.rand(batch, count) < 0.25, -1)
    return random_boxes(batch, count, dtype=dtype), labels


def ssd_case(batch, priors, truths, classes, dtype=torch.float32):
    outputs = torch.randn(batch, priors, 4, dtype=dtype), 2 * torch.randn(batch, priors, classes + 1, dtype=dtype)
    return *outputs, random_priors(priors, dtype), *random_truths(batch, truths, classes, dtype)


def yolo_case(batch, size, boxes_per_cell, classes, dtype=torch.float32):
    targets = reference.yolo_targets(*random_truths(batch, 6, classes, dtype), classes, size, boxes_per_cell)
    return torch.rand_like(targets) * 1.2 - 0.1, targets


def with_gradients(loss, outputs, *arguments, **options):
    """A loss's terms, and the gradients for `outputs` of a sum that weights each term differently."""
    outputs = [output.detach().requires_grad_() for output in outputs]
    terms = loss(*outputs, *arguments, **options)
    gradients = torch.autograd.grad(sum((index + 1.5) * term for index, term in enumerate(terms)), outputs)
    return [term.detach() for term in terms], gradients


def assert_as_reference(ops, operator, *arguments, **options):
    assert_same(getattr(ops, operator)(*arguments, **options), getattr(reference, operator)(*arguments, **options))
