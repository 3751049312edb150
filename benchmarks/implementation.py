"""One library's way to do one job, ready to be timed."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch


class Implementation(NamedTuple):
    """`call` is what is timed. `read` turns its result into fastdet's form, with detections as one dict an image."""

    call: Callable[[], Any]
    read: Callable[[Any], Any] = lambda result: result


def with_backward(function, *inputs):
    """Computes `function(*inputs)` and the inputs' gradients. It reads as a tuple of the result and the gradients.

    The result is a tuple of scalar terms, whose sum is differentiated, or one tensor, which gets a fixed gradient.
    """
    leaves = [value.detach().requires_grad_() for value in inputs]

    @cache
    def upstream(shape, dtype):
        return torch.linspace(1, 2, shape.numel(), dtype=dtype, device=leaves[0].device).view(shape)

    def call():
        result = function(*leaves)
        if isinstance(result, torch.Tensor):
            return result, torch.autograd.grad(result, leaves, upstream(result.shape, result.dtype))
        return result, torch.autograd.grad(sum(result[1:], result[0]), leaves)

    def read(outcome):
        result, gradients = outcome
        return (result if isinstance(result, torch.Tensor) else torch.stack(list(result))).detach(), *gradients

    return Implementation(call, read)


def eager(function):
    return function


def compiled_peer(peer, dynamic=False):
    """For a peer that passes its dense work through its argument `wrap`: the same under `torch.compile`."""

    def build(*arguments, **options):
        torch.compiler.reset()
        return peer(*arguments, wrap=partial(torch.compile, dynamic=dynamic), **options)

    return build


def compiled(function, *arguments):
    """The function as one graph, without argument checks or autograd."""
    return Implementation(partial(torch.compile(function, fullgraph=True, dynamic=False), *arguments))
