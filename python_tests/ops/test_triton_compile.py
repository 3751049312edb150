"""Every Triton kernel compiles for real GPUs, to exact arithmetic, and once for all sizes. None of this needs a GPU.

The interpreter replaces Triton's language when it is imported, so the compiling happens in a child process: this file,
run as a module. There the backend runs on CPU tensors up to the launch itself.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fastdet
from fastdet.backends import selection
from python_tests.ops.examples import Example
from python_tests.ops.specs import Sizes, operators
from python_tests.ops.test_conventions import misaligned

pytest.importorskip("triton")

ARCHITECTURES = (80, 90)
# Triton would specialise on 1 and on multiples of 16.
SIZES = [Sizes(1, 1, 1, 1), Sizes(16, 160, 16, 32), Sizes(33, 5000, 0, 30), Sizes(3, 2049, 65, 7)]
# These may differ by rounding: the library's `exp` and `log` use fused multiply-adds.
TRANSCENDENTAL = {"_encode", "_decode", "_prior_losses", "_gradients", "list_ssd"}
# The assembler may fuse a multiplication that has no rounding mode.
INEXACT = re.compile(r"\b(?:fma\.\S+|mad\.\S*f(?:32|64)|mul\.f(?:32|64)|\S+\.approx\.\S+|\S+\.ftz\.\S+)")
APPROXIMATE_DIVISION = re.compile(r"\bdiv\.(?:full|approx)\S+")


def call_everything(sizes, convert):
    for name in operators():
        example = Example(name, sizes=sizes)
        example.step([convert(tensor) for tensor in example.tensors])


def compile_everything():
    """The names of all kernels, and a record of each compilation with the stage that caused it."""
    from triton.backends.compiler import GPUTarget

    from fastdet.ops.core.triton.launch import Kernel

    compile_kernel, records = Kernel.compile, []

    def compile_offline(kernel, tensors, aligned):
        for architecture in ARCHITECTURES if aligned else ARCHITECTURES[-1:]:
            compiled = compile_kernel(kernel, tensors, aligned, GPUTarget("cuda", architecture, 32))
            ptx = compiled.asm["ptx"]
            records.append(
                {
                    "stage": stage,
                    "name": compiled.name,
                    "architecture": architecture,
                    "is_binary": compiled.asm["cubin"].startswith(b"\x7fELF"),
                    "shared_memory": compiled.metadata.shared,
                    "inexact": sorted(set(INEXACT.findall(ptx))),
                    "approximate_division": APPROXIMATE_DIVISION.findall(ptx),
                    "atomics": re.findall(r"\b(?:atom|red)\.\S+", ptx),
                }
            )

        def run(*arguments):
            for value, kind in zip(arguments[9:], compiled.src.signature.values(), strict=True):
                assert type(value) is (float if kind == "fp64" else int), (compiled.name, kind, value)

        return SimpleNamespace(run=run, function=0, packed_metadata=())

    with (
        mock.patch.object(Kernel, "compile", compile_offline),
        mock.patch("torch._C._cuda_getDevice", return_value=-1, create=True),
        mock.patch("torch._C._cuda_getCurrentRawStream", return_value=0, create=True),
        mock.patch.dict(selection.LOADERS, triton=lambda: selection.Backend(selection._triton_kernel, ("cpu",))),
        fastdet.use_backend("triton"),
    ):
        stage = "dtypes"
        for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            call_everything(
                Sizes(), lambda tensor, dtype=dtype: tensor.to(dtype) if tensor.is_floating_point() else tensor
            )
        stage = "sizes"
        for sizes in SIZES:
            call_everything(sizes, lambda tensor: tensor)
        stage = "unaligned"
        call_everything(Sizes(), misaligned)

    modules = [module for name, module in sys.modules.items() if name.startswith("fastdet.ops.")]
    names = {name for module in modules for name, value in vars(module).items() if isinstance(value, Kernel)}
    return {"kernels": sorted(names), "records": records}


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    child = subprocess.run([sys.executable, "-m", __name__], cwd=root, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return SimpleNamespace(**json.loads(child.stdout))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_to_a_binary(compiled, architecture):
    records = [record for record in compiled.records if record["architecture"] == architecture]
    assert sorted({record["name"] for record in records}) == compiled.kernels != []
    assert all(record["is_binary"] for record in records)
    # What every CUDA GPU gives a block.
    assert max(record["shared_memory"] for record in records) <= 48 * 1024


def test_exact_kernels_neither_fuse_nor_approximate_nor_flush(compiled):
    inexact = {record["name"]: record["inexact"] for record in compiled.records if record["inexact"]}
    assert inexact.keys() == TRANSCENDENTAL


def test_no_kernel_divides_approximately(compiled):
    assert [record["name"] for record in compiled.records if record["approximate_division"]] == []


def test_atomics_are_on_integers(compiled):
    atomics = {atomic for record in compiled.records for atomic in record["atomics"]}
    assert atomics
    assert all(re.search(r"\.[usb](32|64)$", atomic) for atomic in atomics), atomics


def test_a_new_size_compiles_nothing(compiled):
    assert [record["name"] for record in compiled.records if record["stage"] == "sizes"] == []


def test_unaligned_inputs_get_their_own_kernels(compiled):
    unaligned = {record["name"] for record in compiled.records if record["stage"] == "unaligned"}
    assert set(compiled.kernels) - unaligned == {"_normalize", "_scale_sums"}  # these read only our own allocations


if __name__ == "__main__":
    print(json.dumps(compile_everything()))
