"""Inputs for the operator tests, and a way to run them on any backend."""

from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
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
                result = function(*tree_map_only(torch.Tensor, lambda x: x.to(self.device), arguments), **options)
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


def random_priors(count, dtype=torch.float32):
    return to_priors(random_boxes(count, dtype=dtype))


def random_truths(batch, count, classes, dtype=torch.float32):
    """Truths with about a quarter of padding, in any position."""
    labels = torch.randint(classes, (batch, count)).masked_fill(torch.rand(batch, count) < 0.25, -1)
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


def example_calls(dtype=torch.float32):
    """One small valid call of each operator: its arguments, and how many of the first take a gradient."""
    offsets, logits, priors, boxes, labels = ssd_case(2, 70, 5, 3, dtype)
    predictions, targets = yolo_case(2, 3, 2, 3, dtype)
    crowd, scores = clustered_boxes(70, 9, dtype=dtype), torch.rand(70, dtype=dtype)
    return {
        "box_iou": ((crowd, boxes[0].clone()), 2),
        "encode_boxes": ((random_boxes(2, 70, dtype=dtype), priors), 2),
        "decode_boxes": ((offsets, priors), 2),
        "nms": ((crowd, scores, 0.5), 0),
        "batched_nms": ((crowd, scores, torch.randint(3, (70,)), 0.5), 0),
        "match_priors": ((priors, boxes, labels), 0),
        "mine_hard_negatives": ((logits[..., 0].clone(), torch.rand(2, 70) < 0.1), 0),
        "multibox_loss": ((offsets, logits, priors, boxes, labels), 2),
        "multiclass_nms": ((torch.stack([crowd, crowd.flip(0)]), logits.sigmoid()), 0),
        "ssd_detect": ((offsets, logits, priors), 0),
        "yolo_targets": ((boxes, labels, 3), 0),
        "yolo_loss": ((predictions, targets, 3), 1),
        "yolo_detect": ((predictions, 3), 0),
    }


OPERATORS = tuple(name for name in fastdet.ops.__all__ if name.islower() and name != "pad_targets")
FIXED_SHAPE_OPERATORS = tuple(name for name in OPERATORS if name not in ("nms", "batched_nms"))


def example_step(name, device="cpu", dtype=torch.float32):
    """An operator's example arguments, and a function that calls it and takes its gradients."""
    arguments, differentiable = example_calls(dtype)[name]
    operator = getattr(fastdet.ops, name)

    def step(*arguments, operator=operator):
        leaves = [argument.detach().requires_grad_() for argument in arguments[:differentiable]]
        result = operator(*leaves, *arguments[differentiable:])
        results = [result] if isinstance(result, torch.Tensor) else list(result)
        gradients = torch.autograd.grad(sum(value.sum() for value in results), leaves) if leaves else []
        return [value.detach() for value in (*results, *gradients)]

    return tree_map_only(torch.Tensor, lambda x: x.to(device), arguments), step


class Subclass(torch.Tensor):
    """Sends a call through the registered operator."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "fastdet":
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})


def registered_calls(name, device="cpu"):
    """The calls to `torch.ops.fastdet` that an operator and its gradient make."""
    arguments, step = example_step(name, device)
    arguments = [value.as_subclass(Subclass) if isinstance(value, torch.Tensor) else value for value in arguments]
    with Recorder() as recorder:
        step(*arguments)
    return [
        (operator, [x.detach().as_subclass(torch.Tensor) if isinstance(x, torch.Tensor) else x for x in arguments])
        for operator, arguments in recorder.calls
    ]
