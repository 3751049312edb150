"""Which backend runs an operator: the forced one, or the fastest that works for the tensors' device."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch

from fastdet.backends import native
from fastdet.backends.native import BackendUnavailableError
from fastdet.errors import FastdetError


class UnknownBackendError(FastdetError, ValueError):
    """`use_backend` or FASTDET_BACKEND named no backend."""


class Backend(NamedTuple):
    kernel: Callable[[str], Callable[..., Any]]
    device_types: tuple[str, ...] | None  # None for every device


def _native_backend(device_type: str, compiler: str) -> Backend:
    native.load_library(device_type, compiler)
    operators = getattr(torch.ops, native.NAMESPACE)
    # `_op` is the C++ function behind an overload. Its Python wrapper costs a tenth of a small call.
    return Backend(lambda name: getattr(operators, name).default._op, (device_type,))


def _python_backend(name: str, device_types: tuple[str, ...] | None) -> Backend:
    module = import_module(f"fastdet.backends.{name}")
    return Backend(lambda name: getattr(module, name), device_types)


def _require_gpu() -> None:
    if torch.version.cuda is None:
        raise BackendUnavailableError(f"torch {torch.__version__} has no CUDA support. Install a CUDA build of torch")
    if not torch.cuda.is_available():
        raise BackendUnavailableError("torch sees no NVIDIA GPU. Check the driver and CUDA_VISIBLE_DEVICES")


def _load_cuda() -> Backend:
    _require_gpu()
    return _native_backend("cuda", "the CUDA toolkit (nvcc)")


def _load_triton() -> Backend:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not interpreted:
        _require_gpu()
    try:
        return _python_backend("triton", ("cpu", "cuda") if interpreted else ("cuda",))
    except ImportError as error:
        raise BackendUnavailableError(f"Triton does not import ({error}). Run `pip install triton`") from error


LOADERS: dict[str, Callable[[], Backend]] = {
    "cpu": lambda: _native_backend("cpu", "GCC or Clang"),
    "cuda": _load_cuda,
    "triton": _load_triton,
    "reference": lambda: _python_backend("reference", None),
}
FASTEST_FIRST = {"cpu": ("cpu", "reference"), "cuda": ("cuda", "triton", "reference")}

forced_backend = ContextVar("fastdet_backend", default=os.environ.get("FASTDET_BACKEND") or None)


@cache
def _try_loading(name: str) -> Backend | str:
    """The backend, or why it is missing."""
    try:
        return LOADERS[name]()
    except BackendUnavailableError as error:
        return str(error)


def _require(name: str) -> Backend:
    if name not in LOADERS:
        raise UnknownBackendError(f"the backend must be one of {', '.join(LOADERS)}, got {name!r}")
    backend = _try_loading(name)
    if isinstance(backend, str):
        raise BackendUnavailableError(f"fastdet's {name} backend cannot run: {backend}.")
    return backend


@cache
def default_backend(device_type: str) -> str:
    choices = FASTEST_FIRST.get(device_type, ("reference",))
    name = next(name for name in choices if isinstance(_try_loading(name), Backend))
    if name != choices[0]:
        cause = _try_loading(choices[0])
        warnings.warn(f"fastdet uses its slower {name} backend, not {choices[0]}: {cause}.", stacklevel=2)
    return name


@cache
def find_kernel(operator: str, forced: str | None, device: torch.device) -> Callable[..., Any]:
    name = forced or default_backend(device.type)
    backend = _require(name)
    if backend.device_types is not None and device.type not in backend.device_types:
        raise BackendUnavailableError(f"fastdet's {name} backend was forced, but cannot run tensors on {device}.")
    return backend.kernel(operator)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's operators, and their gradients, on one backend. Raises if that backend cannot run."""
    _require(name)
    token = forced_backend.set(name)
    try:
        yield
    finally:
        forced_backend.reset(token)


def backend_problems() -> dict[str, str | None]:
    """For each backend, why it cannot run here, or None if it can."""
    outcomes = {name: _try_loading(name) for name in LOADERS}
    return {name: outcome if isinstance(outcome, str) else None for name, outcome in outcomes.items()}


def available_backends() -> list[str]:
    """The names of the backends that work here."""
    return [name for name, problem in backend_problems().items() if problem is None]
