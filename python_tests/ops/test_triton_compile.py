"""Every Triton kernel compiles for real GPUs, to exact arithmetic, and once for all sizes. None of this needs a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from python_tests.ops.specs import all_specs

pytest.importorskip("triton")

FAMILIES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/spec.py"))
SHARED_MEMORY = 48 * 1024  # what every CUDA GPU gives a block


def run_without_interpreter(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *arguments]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


# One test a family, so that parallel test processes share the compiling and none repeats it.
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_compile(family):
    compiled = run_without_interpreter("python_tests.ops.triton_offline", family)
    records = compiled["records"]
    for architecture in ("80", "90"):
        built = {record["kernel"] for record in records if architecture in record["binaries"]}
        assert built >= set(compiled["kernels"]) != set()
    assert [record["kernel"] for record in records if record["stage"] == "sizes"] == []
    assert {record["aligned"] for record in records if record["stage"] == "unaligned"} == {False}

    for record in records:
        for binary in record["binaries"].values():
            assert binary["is_binary"], record
            assert binary["shared_memory"] <= SHARED_MEMORY, record
            assert not binary["approximate_division"], record
            assert all(re.search(r"\.[usb](32|64)$", atomic) for atomic in binary["atomics"]), record
            may_round = binary["transcendental"] and not all_specs()[record["operator"]].exact
            assert may_round or not binary["inexact"], record
