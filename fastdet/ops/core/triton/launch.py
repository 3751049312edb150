"""Compiling and launching kernels.

A kernel is compiled once per device and set of dtypes and layouts, and never for a size: its scalars have declared
types and stay run-time values. The compiled kernel is then launched directly, since the argument binding of
`function[grid](...)` costs more than most of these kernels run. That launch is the fallback.

Kernels loop with `while`, because the interpreter of Triton 3.6 has no `range` with a run-time bound. The threads of a
program see one another's stores only after a `tl.debug_barrier()`.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.strides import Strided, with_strides

# One answer everywhere: no fused multiply-add, and no flushing of subnormal numbers.
EXACT_ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
SCALAR_TYPES = {tl.int32: "i32", tl.int64: "i64", tl.float64: "fp64"}
VECTOR_BYTES = 16
INTERPRETED = triton.knobs.runtime.interpret
# What a changed interface raises. The driver's failures, which may pass, are RuntimeErrors.
INTERFACE_ERRORS = (AssertionError, AttributeError, ImportError, LookupError, TypeError, ValueError)

device_function: Callable[[Callable[..., Any]], Any] = triton.jit


class View(NamedTuple):
    """What is compiled in of a `Strided` tensor that is not contiguous."""

    dtype: torch.dtype
    adjacent_rows: bool
    adjacent_columns: bool


class Kernel:
    """A Triton kernel on a one-dimensional grid. It takes tensors, then scalars. Later tensors may be None.

    A tensor that is not contiguous is copied, unless its parameter is annotated as `Strided`. So an output must be
    contiguous.
    """

    def __init__(self, function: Callable[..., None], warps: int, registers: int | None) -> None:
        kinds = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
        self.scalar_types = {name: SCALAR_TYPES[kind] for name, kind in kinds.items() if kind in SCALAR_TYPES}
        self.is_strided = {name: kind is Strided for name, kind in kinds.items() if kind not in SCALAR_TYPES}
        self.function = triton.jit(function, do_not_specialize=list(self.scalar_types))
        self.warps, self.registers = warps, registers
        self.variants: dict[tuple[Any, ...], Any] = {}  # None where the direct launch does not work

    def __call__(self, programs: int, tensors: Sequence[Any], *scalars: float) -> None:
        if programs == 0:
            return
        if INTERPRETED:
            with np.errstate(all="ignore"):
                self._bind_and_launch(programs, tensors, scalars)
        elif (device := tensors[0].get_device()) == torch.cuda.current_device():
            self._launch(device, programs, tensors, scalars)
        else:
            with torch.cuda.device(device):
                self._launch(device, programs, tensors, scalars)

    def compile(self, forms: Sequence[torch.dtype | View | None], aligned: bool, target: Any = None) -> Any:
        """Compile for tensors of these forms, and for the current device unless a target is given."""
        from triton.compiler import ASTSource
        from triton.runtime.jit import mangle_type

        types: dict[str, Any] = {}
        constants: dict[tuple[int, ...], int | None] = {}
        hints = {}
        for index, ((name, strided), form) in enumerate(zip(self.is_strided.items(), forms, strict=True)):
            if form is None:
                types[name], constants[index,] = "constexpr", None
            elif isinstance(form, View):
                ones = {2: form.adjacent_rows, 3: form.adjacent_columns}
                strides = ["constexpr" if ones.get(place) else "i64" for place in (1, 2, 3)]
                types[name] = (mangle_type(triton.MockTensor(form.dtype)), *strides)
                constants |= {(index, place): 1 for place, is_one in ones.items() if is_one}
            else:
                pointer = mangle_type(triton.MockTensor(form))
                types[name] = (pointer,) if strided else pointer
                if aligned:
                    hints[(index, 0) if strided else (index,)] = [["tt.divisibility", VECTOR_BYTES]]
        source = ASTSource(self.function, types | self.scalar_types, constants, hints)
        dtypes = [form.dtype if isinstance(form, View) else form for form in forms]
        return triton.compile(source, target, self._options(torch.float64 in dtypes))

    def _options(self, has_float64: bool) -> dict[str, Any]:
        return {"num_warps": self.warps, "maxnreg": None if has_float64 else self.registers, **EXACT_ARITHMETIC}

    def _bind_and_launch(self, programs: int, tensors: Sequence[Tensor | None], scalars: Sequence[float]) -> None:
        arguments = [
            None if tensor is None else with_strides(tensor) if strided else tensor.contiguous()
            for tensor, strided in zip(tensors, self.is_strided.values(), strict=True)
        ]
        has_float64 = any(tensor is not None and tensor.dtype is torch.float64 for tensor in tensors)
        self.function[(programs,)](*arguments, *scalars, **self._options(has_float64))

    def _launch(self, device: int, programs: int, tensors: Sequence[Tensor | None], scalars: Sequence[float]) -> None:
        arguments: list[Any] = []
        forms: list[torch.dtype | View | None] = []
        copies, address_bits = [], 0  # a copy must outlive the launch, or the next would take its memory
        for tensor, strided in zip(tensors, self.is_strided.values(), strict=True):
            if tensor is None:
                arguments.append(0)
                forms.append(None)
                continue
            if not tensor.is_contiguous():
                tensor, *strides = with_strides(tensor) if strided else (tensor.contiguous(),)
                copies.append(tensor)
                if strides:
                    arguments.append((tensor.data_ptr(), *strides))
                    forms.append(View(tensor.dtype, strides[1] == 1 != strides[2], strides[2] == 1))
                    continue
            address = tensor.data_ptr()
            address_bits |= address
            arguments.append((address,) if strided else address)
            forms.append(tensor.dtype)

        aligned = address_bits % VECTOR_BYTES == 0
        key = (device, aligned, *forms)
        if compiled := self.variants.get(key):
            compiled[programs, 1, 1](*arguments, *scalars)
        elif key in self.variants:
            self._bind_and_launch(programs, tensors, scalars)
        else:
            try:
                compiled = self.compile(forms, aligned)
                compiled[programs, 1, 1](*arguments, *scalars)
            except INTERFACE_ERRORS as error:
                self._bind_and_launch(programs, tensors, scalars)
                compiled = None
                message = f"fastdet launches its kernels more slowly on Triton {triton.__version__}: {error!r}"
                warnings.warn(message, stacklevel=1)
            self.variants[key] = compiled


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
