"""The CPU kernels' use of threads and instruction sets."""

import multiprocessing
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fastdet
from fastdet import _native
from python_tests.ops.cpu import assert_always, cpu
from python_tests.ops.examples import Example
from python_tests.ops.specs import Sizes, operators
from python_tests.ops.support import (
    assert_same,
    random_boxes,
)

ENOUGH_FOR_THREADS = Sizes(batch=5, rows=8000, truths=20, classes=20)


@pytest.mark.parametrize("batch", [1, ENOUGH_FOR_THREADS.batch])
@pytest.mark.parametrize("name", operators())
def test_no_bit_depends_on_the_instruction_set_or_thread_count(name, batch, threads):
    example = Example(name, sizes=ENOUGH_FOR_THREADS._replace(batch=batch))
    threads(1)
    wanted = example.step()
    for count in (2, 3):
        threads(count)
        assert_always(example.step, wanted)


@pytest.mark.parametrize("name", operators())
def test_python_threads_do_not_disturb_one_another(name):
    example = Example(name, sizes=ENOUGH_FOR_THREADS)
    wanted = example.step()
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: example.step(), range(8)):
            assert_same(got, wanted)


def _check_iou(boxes, wanted):
    assert (fastdet.ops.box_iou(boxes, boxes).numpy() == wanted).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(threads):
    threads(2)
    boxes = random_boxes(1000)
    child = multiprocessing.get_context("fork").Process(
        target=_check_iou, args=(boxes, cpu.box_iou(boxes, boxes).numpy())
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_an_unknown_instruction_set_is_refused():
    assert _native.instruction_sets()[-1] == "baseline"
    with pytest.raises(ValueError, match=r"one of .*baseline on this machine, got 'mmx'"):
        _native.use_instruction_set("mmx")


def test_the_build_notices_a_symbol_that_leaks(tmp_path):
    script = Path(__file__).parents[2] / "csrc" / "core" / "cpu" / "check_symbols.cmake"

    def check(namespace):
        source = f"namespace {namespace} {{ inline int shared() {{ return 1; }} }} auto use = {namespace}::shared;"
        subprocess.run(["c++", "-xc++", "-c", "-", "-o", tmp_path / "one.o"], input=source, text=True, check=True)
        command = ["cmake", "-DNM=nm", "-DSET=avx2", f"-DOBJECTS={tmp_path / 'one.o'}", "-P", script]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert check("fastdet::avx2").returncode == 0
    assert "6shared" in check("fastdet").stderr
