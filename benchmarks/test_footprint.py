"""Peak memory and start-up time. Each measurement runs in a fresh process."""

import ctypes
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torch.utils._pytree import tree_leaves

from benchmarks import own
from benchmarks.ops import all_cases

STARTS = 5
MEMORY = {case.name: case for case in all_cases("memory")}
TIMED_IMPORT = """
import time, torch
start = time.perf_counter()
import fastdet.ops
print(time.perf_counter() - start)
"""


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def peak_beyond_inputs_and_outputs(job):
    case = MEMORY[job]
    own.public(case.benchmark, *case.warm_up(), **case.options).call()
    implementation = own.public(case.benchmark, *case.arguments(), **case.options)
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory, still resident, would be used unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    outputs = tree_leaves(implementation.call())
    return resident_bytes("VmHWM") - before - sum(output.nbytes for output in outputs)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
@pytest.mark.parametrize("job", MEMORY)
def test_peak_memory(record, job):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        used = pool.apply(peak_beyond_inputs_and_outputs, (job,))
    record("memory", job, "bytes", used)
    assert used < MEMORY[job].most_bytes


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def test_import_time(record):
    seconds = statistics.median(float(python("-c", TIMED_IMPORT)) for _ in range(STARTS))
    record("start-up", "`import fastdet.ops` after `import torch`", "seconds", seconds)


def test_help_time(record):
    def seconds():
        start = time.perf_counter()
        assert "train" in python("-m", "fastdet", "--help")
        return time.perf_counter() - start

    record("start-up", "`fastdet --help`", "seconds", statistics.median(seconds() for _ in range(STARTS)))
