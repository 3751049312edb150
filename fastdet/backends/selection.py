"""Which backend runs an operator: the forced one, or the fastest that works for the tensors' device."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.backends import native
from fastdet.backends.native import BackendUnavailableError
from fastdet.errors import FastdetError

Kernel = Callable[..., Any]


class UnknownBackendError(FastdetError, ValueError):
    """`use_backend` or FASTDET_BACKEND named no backend."""


class Backend(NamedTuple):
    kernel: Callable[[str, str], Kernel]  # from the family's package and the operator's name
    device_types: tuple[str, ...] | None  # None for every device
    # Set for a backend that can load and still fail on a device, which is therefore tried there before use.
    cure_if_trial_fails: str | None = None


def _native_kernel(family: str, name: str) -> Any:
    # `_op` is the C++ function behind an overload. Its Python wrapper costs over a tenth of a small call.
    return getattr(getattr(torch.ops, native.NAMESPACE), name).default._op


def _triton_kernel(family: str, name: str) -> Any:
    function = getattr(import_module(f"{family}.triton"), name)
    return lambda *arguments: function(*[_as_stored(x) if isinstance(x, Tensor) else x for x in arguments])


def _as_stored(tensor: Tensor) -> Tensor:
    """A constant whose memory holds its values, as that of a negated view or of autograd's lazy zeros does not."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return (tensor.detach() if tensor.requires_grad else tensor).resolve_neg()


def _reference_kernel(family: str, name: str) -> Kernel:
    return _on_dense_constants(getattr(import_module(f"{family}.reference"), name))


def _on_dense_constants(function: Kernel) -> Kernel:
    """PyTorch's own sums depend on the layout, and its results would take gradients."""
    return lambda *arguments: function(*[x.detach().contiguous() if isinstance(x, Tensor) else x for x in arguments])


def _native_backend(device_type: str, compiler: str, cure: str | None = None) -> Backend:
    native.load_library(device_type, compiler)
    return Backend(_native_kernel, (device_type,), cure)


def _require_gpu() -> None:
    if torch.version.hip is not None:
        raise BackendUnavailableError("its kernels are for NVIDIA GPUs, and fastdet has none for AMD's (ROCm)")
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
        import_module("triton")
    except ImportError as error:
        raise BackendUnavailableError(f"Triton does not import ({error}). Run `pip install triton`") from error
    if interpreted:
        return Backend(_triton_kernel, ("cpu", "cuda"))
    return Backend(_triton_kernel, ("cuda",), "Triton needs a recent GPU, a C compiler and Python's headers")


LOADERS: dict[str, Callable[[], Backend]] = {
    "cpu": lambda: _native_backend("cpu", "GCC or Clang"),
    "cuda": _load_cuda,
    "triton": _load_triton,
    "reference": lambda: Backend(_reference_kernel, None),
}
FASTEST_FIRST = {"cpu": ("cpu", "reference"), "cuda": ("cuda", "triton", "reference")}

forced_backend = ContextVar("fastdet_backend", default=os.environ.get("FASTDET_BACKEND") or None)


def is_out_of_memory(error: Exception) -> bool:
    """Native code cannot raise torch's own class, and torch's CPU allocator does not."""
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(phrase in str(error) for phrase in phrases)


@cache
def _try_loading(name: str) -> Backend | str:
    """The backend, or why it is missing."""
    try:
        return LOADERS[name]()
    except BackendUnavailableError as error:
        return str(error)


@dataclass
class _Trial:
    """Whether a backend works on a device. A failure may pass, so it is tried again after 1, 2, 4, 8, ... calls."""

    backend: Backend
    device: torch.device | str
    problem: str | None = "it has not been tried"
    calls: int = 0

    def find_problem(self) -> str | None:
        if self.problem:
            if self.calls & (self.calls - 1) == 0:
                self.problem = self._run()
            self.calls += 1
        return self.problem

    def _run(self) -> str | None:
        try:
            boxes = torch.zeros(1, 4, dtype=torch.float32, device=self.device)
            import_module("fastdet.ops")  # for the native kernels' schemas
            self.backend.kernel("fastdet.ops.iou", "box_iou")(boxes, boxes)
        except Exception as error:  # compilers and drivers fail with errors of many types
            if is_out_of_memory(error):  # a slower backend would need more
                raise torch.OutOfMemoryError(str(error)) from error
            return f"a trial kernel failed ({error}). {self.backend.cure_if_trial_fails}"
        return None


_trial = cache(_Trial)


def _try_running(name: str, device: torch.device | None) -> Backend | str:
    """The backend, or why it is missing or fails on this device, which is its first kind of device by default."""
    backend = _try_loading(name)
    if isinstance(backend, str) or not backend.cure_if_trial_fails or not backend.device_types:
        return backend
    return _trial(backend, device or backend.device_types[0]).find_problem() or backend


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


_warned_of: set[tuple[str, str]] = set()


def default_backend(device: torch.device | str) -> str:
    device, causes = torch.device(device), []
    for name in FASTEST_FIRST.get(device.type, ("reference",)):
        if isinstance(outcome := _try_running(name, device), Backend):
            break
        causes.append(f"Not {name}: {outcome}.")
    if causes and (device.type, name) not in _warned_of:
        _warned_of.add((device.type, name))
        warnings.warn(f"fastdet uses its slower {name} backend. {' '.join(causes)}", stacklevel=2)
    return name


class Kernels(dict[tuple[str | None, torch.device], Kernel | None]):
    """An operator's kernels, by the forced backend and the device. None stands for meta tensors, which need none."""

    def __init__(self, family: str, operator: str) -> None:
        self.family, self.operator = family, operator

    def __missing__(self, key: tuple[str | None, torch.device]) -> Kernel | None:
        forced, device = key
        if device.type == "meta" and not forced:
            return None
        name = forced or default_backend(device)
        kernel = _require(name, device).kernel(self.family, self.operator)
        loadable = (other for other in FASTEST_FIRST.get(device.type, ()) if isinstance(_try_loading(other), Backend))
        if forced or name == next(loadable, name):  # else a faster backend may yet pass its trial
            self[key] = kernel
        return kernel


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within a `with` block, run this thread's operators on one backend.

    The gradients of eager calls made in the block use it too. The environment variable `FASTDET_BACKEND` forces a
    backend for the whole process. A forced backend never falls back: an operator that it cannot run raises.

    Args:
        name: `cpu`, `cuda`, `triton` or `reference`.

    Raises:
        ValueError: If no backend has this name.
        RuntimeError: If the backend cannot run here. The message gives the cause and the cure.
    """
    _require(name)
    token = forced_backend.set(name)
    try:
        yield
    finally:
        forced_backend.reset(token)


def backend_problems() -> dict[str, str | None]:
    """For each backend, why it cannot run here, or None if it can."""
    problems: dict[str, str | None] = {}
    for name in LOADERS:
        try:
            problems[name] = outcome if isinstance(outcome := _try_running(name, None), str) else None
        except torch.OutOfMemoryError as error:
            problems[name] = str(error)
    return problems


def available_backends() -> list[str]:
    """The names of the backends that work here."""
    return [name for name, problem in backend_problems().items() if problem is None]
