"""Compiles one family's Triton kernels without a GPU, and prints what came of it as JSON.

The interpreter replaces Triton's language when it is imported, so this runs as a process of its own. The backend runs
on CPU tensors up to the launch itself.
"""

import json
import re
import sys
from importlib import import_module
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget

import fastdet
from fastdet.backends import selection
from fastdet.ops.core.triton import launch
from python_tests.ops.examples import Example, map_floats
from python_tests.ops.specs import Sizes
from python_tests.ops.test_conventions import channels_first, misaligned

# Beside float32, only bfloat16 has instructions that one architecture lacks.
ARCHITECTURES = {torch.float32: (80, 90), torch.bfloat16: (80, 90), torch.float16: (80,), torch.float64: (90,)}
# Triton would specialise on 1 and on multiples of 16.
SIZES = [Sizes(1, 1, 1, 1), Sizes(16, 160, 16, 32), Sizes(33, 5000, 0, 30), Sizes(3, 2049, 65, 7)]
# The library's own functions use fused multiply-adds and approximations.
TRANSCENDENTAL = re.compile(r"\b(?:math\.(?:exp2?|log2?|sin|cos|erf)|tt\.extern_elementwise)\b")
# The assembler may fuse a multiplication that has no rounding mode.
INEXACT = re.compile(r"\b(?:fma\.\S+|mad\.\S*f(?:32|64)|mul\.f(?:32|64)|\S+\.approx\.\S+|\S+\.ftz\.\S+)")


def describe(compiled):
    ptx = compiled.asm["ptx"]
    return {
        "is_binary": compiled.asm["cubin"].startswith(b"\x7fELF"),
        "shared_memory": compiled.metadata.shared,
        "transcendental": bool(TRANSCENDENTAL.search(compiled.asm["ttir"])),
        "inexact": sorted(set(INEXACT.findall(ptx))),
        "approximate_division": re.findall(r"\bdiv\.(?:full|approx)\S+", ptx),
        "atomics": re.findall(r"\b(?:atom|red)\.\S+", ptx),
        "wide_loads": len(re.findall(r"\bld\.global\S*\.v4\.", ptx)),
    }


class Unlaunched:
    """Stands for a compiled kernel, and checks the types of its scalars."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.check

    def check(self, *arguments):
        scalars = arguments[len(self.kernel.is_strided) :]
        for value, (name, kind) in zip(scalars, self.kernel.scalar_types.items(), strict=True):
            assert type(value) is (float if kind == "fp64" else int), (name, kind, value)


def compile_family(family):
    """The names of the family's kernels, and a record of each variant with the stage that asked for it."""
    specs, compile_kernel, records = import_module(f"python_tests.ops.{family}.spec").SPECS, launch.Kernel.compile, []

    def run(stage, convert, sizes, architectures=()):
        def compile_offline(kernel, forms, aligned):
            record = {"stage": stage, "operator": name, "kernel": kernel.function.__name__, "aligned": aligned}
            targets = [GPUTarget("cuda", architecture, 32) for architecture in architectures]
            binaries = {target.arch: describe(compile_kernel(kernel, forms, aligned, target)) for target in targets}
            records.append(record | {"binaries": binaries})
            return Unlaunched(kernel)

        with mock.patch.object(launch.Kernel, "compile", compile_offline):
            for name in specs:
                example = Example(name, sizes=sizes)
                example.step(map_floats(convert, example.tensors))

    with (
        mock.patch("torch.cuda.current_device", return_value=-1),
        mock.patch.object(launch, "INTERFACE_ERRORS", ()),
        mock.patch.dict(selection.LOADERS, triton=lambda: selection.Backend(selection._triton_kernel, ("cpu",))),
        fastdet.use_backend("triton"),
    ):
        for dtype, architectures in ARCHITECTURES.items():
            run(str(dtype), lambda tensor, dtype=dtype: tensor.to(dtype), Sizes(), architectures)
        run("channels-first", channels_first, Sizes(), (90,))
        run("unaligned", misaligned, Sizes())
        for sizes in SIZES:
            run("sizes", torch.clone, sizes)
        run("sizes", channels_first, SIZES[1])

    modules = [module for name, module in sys.modules.items() if name.startswith(f"fastdet.ops.{family}.")]
    kernels = [value for module in modules for value in vars(module).values() if isinstance(value, launch.Kernel)]
    return {"kernels": [kernel.function.__name__ for kernel in kernels], "records": records}


if __name__ == "__main__":
    print(json.dumps(compile_family(sys.argv[1])))
