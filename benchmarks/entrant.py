"""One library's way to do one job, ready to be timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Entrant(NamedTuple):
    """`call` is what is timed. `read` turns its result into fastdet's form, with detections as one dict an image."""

    call: Callable[[], Any]
    read: Callable[[Any], Any] = lambda result: result


def with_backward(loss, *outputs):
    """An entrant that computes `loss(*outputs)`, a tuple of terms, and the gradients of their sum."""
    leaves = [output.detach().requires_grad_() for output in outputs]

    def call():
        first, *others = terms = loss(*leaves)
        return terms, torch.autograd.grad(sum(others, first), leaves)

    return Entrant(call, lambda result: (torch.stack(list(result[0])).detach(), *result[1]))
