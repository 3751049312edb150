"""Compiles and launches Triton kernels without a GPU, on CPU tensors and a driver that only notes each launch.

The interpreter replaces Triton's language when it is imported, so this runs as a process of its own. Each line of its
input names a function here and its arguments, and it answers with a line of JSON.
"""

import builtins
import json
import re
import sys
import traceback
import warnings
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fastdet
from fastdet.backends import selection
from fastdet.ops.coding import triton as coding
from fastdet.ops.core.triton import launch
from python_tests.ops.examples import Example, map_floats
from python_tests.ops.specs import Call, Sizes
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
    }


def all_kernels(prefix):
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefix)]
    return [value for module in modules for value in vars(module).values() if isinstance(value, launch.Kernel)]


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
            for name, spec in specs.items():
                for others in ({}, *spec.other_kernels):
                    arguments, options = spec.example(sizes)
                    example = Example(name, call=Call(arguments, options | others))
                    example.step(map_floats(convert, example.tensors))

    with (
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

    return {
        "kernels": [kernel.function.__name__ for kernel in all_kernels(f"fastdet.ops.{family}.")],
        "records": records,
    }


def launch_decoding(layout, error=None):
    """Each of two calls' launch or error, when the first direct launch raises the built-in `error`."""
    launches = []

    def launcher(source, metadata):
        def note(*arguments):
            (offsets, *strides), _priors, _boxes, *scalars = arguments[-7:]
            direct = isinstance(offsets, int)
            in_place = (offsets if direct else offsets.data_ptr()) == values.data_ptr()
            launches.append({"direct": direct, "in_place": in_place, "strides": strides, "scalars": scalars})

        return note

    def load_binary(name, binary, *_):
        return None, None, 0, 0, 1024  # the module, function, registers, spills and most threads

    utils = SimpleNamespace(load_binary=load_binary, get_device_properties=lambda _: {"max_shared_mem": 48 * 1024})
    driver = mock.Mock(launcher_cls=launcher, utils=utils, get_current_target=lambda: GPUTarget("cuda", 90, 32))
    triton.runtime.driver.set_active(driver)
    values = {"contiguous": torch.clone, "channels-first": channels_first}[layout](torch.ones(2, 70, 4))
    outcomes = [vars(builtins)[error]("changed"), mock.DEFAULT] if error else None
    with (
        mock.patch.object(coding._decode, "compile", wraps=coding._decode.compile, side_effect=outcomes),
        warnings.catch_warnings(record=True) as warned,
    ):
        for _ in range(2):
            try:
                coding.decode_boxes(values, torch.ones(70, 4), 0.1, 0.2)
            except RuntimeError as failure:
                launches.append(str(failure))
    return {"launches": launches, "warnings": [str(warning.message) for warning in warned]}


def box_loads():
    """The kinds of load with which decoding reads contiguous boxes, by whether they are aligned."""
    target, forms = GPUTarget("cuda", 90, 32), [torch.float32] * 3
    listings = [coding._decode.compile(forms, aligned, target).asm["ptx"] for aligned in (True, False)]
    return [sorted(set(re.findall(r"\bld\.global\S*", ptx))) for ptx in listings]


if __name__ == "__main__":
    torch.cuda.current_device = lambda: -1  # as for CPU tensors
    for line in sys.stdin:
        for kernel in all_kernels("fastdet.ops."):
            kernel.variants.clear()
        function, *arguments = line.split()
        try:
            print(json.dumps({"result": globals()[function](*arguments)}), flush=True)
        except Exception:
            print(json.dumps({"error": traceback.format_exc()}), flush=True)
