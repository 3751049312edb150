"""Compiling and launching kernels.

A kernel is compiled once per device and set of dtypes, and never for a size: its scalars have declared types and stay
run-time values. Launches go straight to the compiled kernel, since Triton's own argument binding would cost more than
most of these kernels run.

Kernels loop with `while`, because the interpreter of Triton 3.6 has no `range` with a run-time bound. The threads of a
program see one another's stores only after a `tl.debug_barrier()`.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

# One answer everywhere: no fused multiply-add, and no flushing of subnormal numbers.
EXACT_ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
SCALAR_TYPES = {tl.int32: "i32", tl.int64: "i64", tl.float64: "fp64"}
VECTOR_BYTES = 16
INTERPRETED = triton.knobs.runtime.interpret

device_function: Callable[[Callable[..., Any]], Any] = triton.jit


class Kernel:
    """A Triton kernel on a one-dimensional grid. It takes tensors, then scalars. Later tensors may be None."""

    def __init__(self, function: Callable[..., None], warps: int, registers: int | None) -> None:
        self.function = triton.jit(function)
        self.warps, self.registers = warps, registers
        self.scalar_types = [SCALAR_TYPES[kind] for kind in function.__annotations__.values() if kind in SCALAR_TYPES]
        self.variants: dict[tuple[Any, ...], Any] = {}

    def compile(self, tensors: Sequence[Tensor | None], aligned: bool, target: Any = None) -> Any:
        """Compile for these tensors' dtypes, and for the current device unless a target is given."""
        names = self.function.arg_names
        types = ["constexpr" if tensor is None else mangle_type(tensor) for tensor in tensors]
        absent = {names[index]: None for index, tensor in enumerate(tensors) if tensor is None}
        hints = {
            (index,): [["tt.divisibility", VECTOR_BYTES]]
            for index, tensor in enumerate(tensors)
            if aligned and tensor is not None
        }
        source = ASTSource(self.function, dict(zip(names, types + self.scalar_types, strict=True)), absent, hints)
        registers = None if "*fp64" in types else self.registers
        return triton.compile(source, target, {"num_warps": self.warps, "maxnreg": registers, **EXACT_ARITHMETIC})

    def __call__(self, programs: int, tensors: Sequence[Any], *scalars: float) -> None:
        if programs == 0:
            return
        if INTERPRETED:
            with np.errstate(all="ignore"):
                self.function[(programs,)](*tensors, *scalars)
        elif (device := tensors[0].get_device()) == torch._C._cuda_getDevice():
            self._launch(device, programs, tensors, scalars)
        else:
            with torch.cuda.device(device):
                self._launch(device, programs, tensors, scalars)

    def _launch(self, device: int, programs: int, tensors: Sequence[Any], scalars: Sequence[float]) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        aligned = reduce(or_, addresses) % VECTOR_BYTES == 0
        key = (device, aligned, *[None if tensor is None else tensor.dtype for tensor in tensors])
        variant = self.variants.get(key)
        if variant is None:
            compiled = self.compile(tensors, aligned)
            # Reading `run` loads the binary, which sets `function`.
            variant = self.variants[key] = (compiled.run, compiled.function, compiled.packed_metadata, compiled)
        run, function, metadata, _ = variant
        stream = torch._C._cuda_getCurrentRawStream(device)
        run(programs, 1, 1, stream, function, metadata, None, None, None, *addresses, *scalars)


def kernel(warps: int, registers: int | None = None) -> Callable[[Callable[..., None]], Kernel]:
    """A cap on each thread's registers lets more programs share a multiprocessor. In float64 it would only spill."""
    return partial(Kernel, warps=warps, registers=registers)


def blocks(count: int, size: tl.constexpr) -> int:
    """How many blocks of this size cover the count."""
    return -(-count // int(size.value))


@device_function
def image_and_block(program: tl.tensor, count: tl.tensor, size: tl.constexpr) -> tl.tuple:
    """For a grid of `batch * blocks(count, size)` programs: this one's 64-bit image, and its indices in that image."""
    per_image = (count + (size - 1)) // size
    return (program // per_image).to(tl.int64), program % per_image * size + tl.arange(0, size)
