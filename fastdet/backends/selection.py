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
    # Set for a backend that can load and still fail on a device, which is therefore tried there before use.
    cure_if_trial_fails: str | None = None


def _native_kernel(name: str) -> Any:
    # `_op` is the C++ function behind an overload. Its Python wrapper costs a tenth of a small call.
    return getattr(getattr(torch.ops, native.NAMESPACE), name).default._op


def _native_backend(device_type: str, compiler: str, cure: str | None = None) -> Backend:
    native.load_library(device_type, compiler)
    return Backend(_native_kernel, (device_type,), cure)


def _python_backend(name: str, device_types: tuple[str, ...] | None, cure: str | None = None) -> Backend:
    module = import_module(f"fastdet.backends.{name}")
    return Backend(lambda name: getattr(module, name), device_types, cure)


def _require_gpu() -> None:
    if torch.version.cuda is None:
        raise BackendUnavailableError(f"torch {torch.__version__} has no CUDA support. Install a CUDA build of torch")
    if not torch.cuda.is_available():
        raise BackendUnavailableError("torch sees no NVIDIA GPU. Check the driver and CUDA_VISIBLE_DEVICES")


def _load_cuda() -> Backend:
    _require_gpu()
    cure = "Reinstall fastdet with CUDAARCHS=native and an nvcc that is no newer than the driver"
    return _native_backend("cuda", "the CUDA toolkit (nvcc)", cure)


def _load_triton() -> Backend:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not interpreted:
        _require_gpu()
    try:
        if interpreted:
            return _python_backend("triton", ("cpu", "cuda"))
        return _python_backend("triton", ("cuda",), "Triton needs a recent GPU, a C compiler and Python's headers")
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


@cache
def _try_running(name: str, device: torch.device | None) -> Backend | str:
    """The backend, or why it is missing or fails on this device, which is its first kind of device by default."""
    backend = _try_loading(name)
    if isinstance(backend, str) or not backend.cure_if_trial_fails or not backend.device_types:
        return backend
    boxes = torch.zeros(1, 4, dtype=torch.float32, device=device or backend.device_types[0])
    try:
        backend.kernel("box_iou")(boxes, boxes)
    except Exception as error:  # compilers and drivers fail with errors of many types
        return f"a trial kernel failed ({error}). {backend.cure_if_trial_fails}"
    return backend


def _require(name: str, device: torch.device | None = None) -> Backend:
    if name not in LOADERS:
        raise UnknownBackendError(f"the backend must be one of {', '.join(LOADERS)}, got {name!r}")
    backend = _try_loading(name)
    if device is not None and isinstance(backend, Backend):
        if backend.device_types is not None and device.type not in backend.device_types:
            raise BackendUnavailableError(f"fastdet's {name} backend was forced, but cannot run tensors on {device}.")
        backend = _try_running(name, device)
    if isinstance(backend, str):
        raise BackendUnavailableError(f"fastdet's {name} backend cannot run: {backend}.")
    return backend


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def default_backend(device: torch.device | str) -> str:
    device = torch.device(device)
    choices = FASTEST_FIRST.get(device.type, ("reference",))
    name = next(name for name in choices if isinstance(_try_running(name, device), Backend))
    if name != choices[0]:
        causes = " ".join(f"Not {other}: {_try_running(other, device)}." for other in choices[: choices.index(name)])
        _warn_once(f"fastdet uses its slower {name} backend. {causes}")
    return name


@cache
def find_kernel(operator: str, forced: str | None, device: torch.device) -> Callable[..., Any]:
    if device.type == "meta" and not forced:
        return _native_kernel(operator)  # type: ignore[no-any-return]  # its fake kernel needs no library
    return _require(forced or default_backend(device), device).kernel(operator)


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
    outcomes = {name: _try_running(name, None) for name in LOADERS}
    return {name: outcome if isinstance(outcome, str) else None for name, outcome in outcomes.items()}


def available_backends() -> list[str]:
    """The names of the backends that work here."""
    return [name for name, problem in backend_problems().items() if problem is None]
