"""The choice of device, precision and memory settings that suits this machine."""

import ctypes
import os
import platform

import torch

from fastdet.errors import FastdetError

_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, checked to work. Without a name (or with "auto"): the GPU if there is one, else the CPU."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for a missing device
        raise FastdetError(f"Cannot use device {str(name)!r}: {str(error).splitlines()[0]}") from error
    return device


def choose_dtype(device: torch.device, precision: str | None = None) -> torch.dtype:
    """The dtype for convolutions. Without a precision (or with "auto"): a half where the hardware has one."""
    if precision is not None and precision != "auto":
        if precision not in _PRECISIONS:
            raise FastdetError(f"Unknown precision {precision!r}; choose from auto, {', '.join(_PRECISIONS)}")
        return _PRECISIONS[precision]
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        has_tensor_cores = torch.cuda.get_device_capability(device) >= (7, 0)
        return torch.float16 if has_tensor_cores else torch.float32
    # Emulated bfloat16 is slower than float32. CPUs with AMX have this instruction too.
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """A context in which convolutions run in `dtype`."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Make glibc reuse large freed blocks for the rest of the process.

    By default it returns them to the system, so on the CPU every step pays a page fault per 4 KB of activations.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
