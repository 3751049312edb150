"""How an adapter makes sure that it will give the host's own results."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fastdet.backends import use_backend
from fastdet.errors import FastdetError


class UnsupportedModelError(FastdetError):
    """A model, subclass, setting or host version whose results fastdet cannot give."""


def require_inherited(instance: object, base: type, *methods: str) -> None:
    """Refuse an object that is no `base`, or that overrides one of these methods in its class or on itself."""
    name = type(instance).__name__
    if not isinstance(instance, base):
        raise UnsupportedModelError(f"fastdet can replace a {base.__name__}, but this model has a {name}")
    for method in methods:
        if method in vars(instance) or getattr(type(instance), method) != getattr(base, method):
            raise UnsupportedModelError(f"this {name} overrides {base.__name__}.{method}, which fastdet would replace")


@contextmanager
def known_interface(host: str, part: str) -> Iterator[None]:
    """Refuse a release whose interfaces have moved, like one that gives other results."""
    try:
        yield
    except (AttributeError, ImportError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedModelError(
            f"fastdet does not know how {_release(host)} calls this model's {part}: {error}"
        ) from error


@contextmanager
def trial() -> Iterator[None]:
    """Run seeded, on the CPU, with gradients and without autocast, and leave the user's random numbers alone.

    Give the host's code made-up network outputs in here, so that no weight or batch-norm statistic is involved.
    """
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        use_backend("reference"),  # the user may have forced one that has no CPU kernels
    ):
        torch.default_generator.manual_seed(0)  # torch.manual_seed would seed the GPUs too
        yield


def require_same(ours: Any, theirs: Any, *, host: str, part: str, tolerance: float = 1e-4) -> None:
    """Refuse a host whose result differs from ours. Results are tensors, or nested lists and dicts of them."""
    try:
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance / 10)
    except AssertionError as difference:
        raise UnsupportedModelError(
            f"{_release(host)} computes this model's {part} in a way that fastdet does not know"
        ) from difference


def _release(host: str) -> str:
    return f"{host} {sys.modules[host].__version__}"
