"""Every Triton kernel compiles for real GPUs, to exact arithmetic, and once for all sizes. None of this needs a GPU."""

import json
import os
import re
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import pytest

from python_tests.ops.specs import all_specs

pytest.importorskip("triton")

FAMILIES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/spec.py"))
SHARED_MEMORY = 48 * 1024  # what every CUDA GPU gives a block


@pytest.fixture(scope="session")
def offline():
    """Calls a function of `triton_offline.py`."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, pipes = [sys.executable, "-m", "python_tests.ops.triton_offline"], {"stdin": PIPE, "stdout": PIPE}
    with Popen(command, cwd=Path(__file__).parents[2], env=environment, text=True, **pipes) as child:

        def call(*words):
            print(*words, file=child.stdin, flush=True)
            answer = json.loads(child.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield call
        child.kill()  # processes that were forked meanwhile may hold its input open


# One test a family, so that parallel test processes share the compiling and none repeats it.
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_compile(offline, family):
    compiled = offline("compile_family", family)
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


def test_contiguous_boxes_are_read_whole_only_if_aligned(offline):
    assert offline("box_loads") == [["ld.global.v4.b32"], ["ld.global.b32"]]


@pytest.mark.parametrize(("layout", "strides"), [("contiguous", []), ("channels-first", [560, 1, 70])])
def test_the_usual_launch_takes_over_if_the_direct_one_changes(offline, layout, strides):
    launch = {"direct": True, "in_place": True, "strides": strides, "scalars": [140, 70, 0.1, 0.2]}
    assert offline("launch_decoding", layout) == {"launches": [launch] * 2, "warnings": []}
    changed = offline("launch_decoding", layout, "TypeError")
    assert changed["launches"] == [launch | {"direct": False}] * 2
    assert ["more slowly" in warning for warning in changed["warnings"]] == [True]


def test_a_failure_of_the_driver_is_raised_and_not_remembered(offline):
    failure, launch = offline("launch_decoding", "contiguous", "RuntimeError")["launches"]
    assert failure == "changed"
    assert launch["direct"]
