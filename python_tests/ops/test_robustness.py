"""Raw entry points, threads, worker processes and long runs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import fastdet
from python_tests.ops.examples import Example, registered_calls
from python_tests.ops.specs import Sizes, all_specs, operators
from python_tests.ops.support import assert_same, ssd_case


def replacements(example):
    """For each argument of each raw call: its name and value, and a call that replaces it."""
    for operator, arguments in registered_calls(example):
        # The dispatcher leaves out the last arguments where they have their defaults.
        arguments += [parameter.default_value for parameter in operator._schema.arguments[len(arguments) :]]
        for place, (parameter, value) in enumerate(zip(operator._schema.arguments, arguments, strict=True)):

            def call(other, operator=operator, before=arguments[:place], after=arguments[place + 1 :]):
                return operator(*before, other, *after)

            yield parameter.name, value, call


@pytest.mark.parametrize("name", operators())
def test_raw_calls_refuse_shapes_that_do_not_fit(name):
    for argument, value, call in replacements(Example(name)):
        if not isinstance(value, torch.Tensor):
            continue
        free = all_specs()[name].free_axes.get(argument, [])
        shortened = [value.narrow(axis, 0, size - 1) for axis, size in enumerate(value.shape) if axis not in free]
        for misfit in [*shortened, value.new_empty(0, 0, 0, 0, 0)]:
            with pytest.raises(ValueError, match=" must "):
                call(misfit.clone())


@pytest.mark.parametrize("name", operators())
@pytest.mark.parametrize("ops", ["cpu-avx2", "cpu-baseline", "triton", "cuda", "emulated"], indirect=True)
def test_raw_calls_survive_any_values(ops, name):
    """Mostly for the sanitizers. Here, the operator must still give its usual answer afterwards."""
    example = Example(name, ops.device, Sizes(batch=ops.size(2, 1)))
    wanted = example.step()
    for argument, value, call in replacements(example):
        if isinstance(value, torch.Tensor):
            noise = torch.randint(256, (value.nbytes,), dtype=torch.uint8, device=ops.device)
            others = [noise.view(value.dtype).view(value.shape)] if value.dtype is not torch.bool else []
        else:
            others = {float: [-1.0, 1e300, float("nan")], int: [-7, 0, 14]}.get(type(value), [])
            others = [-1, 2**40] if argument == "top_k" else others
        for other in others:
            with suppress(ValueError):
                call(other)
    assert_same(example.step(), wanted)


@pytest.mark.parametrize("ops", ["reference", "cpu-avx2", "cpu-baseline", "cuda"], indirect=True)
def test_several_threads_at_once(ops):
    examples = [Example(name, ops.device) for name in operators()]
    examples += [Example(name, ops.device, Sizes(8, 8732, 8, 20)) for name in ("multibox_loss", "ssd_detect")]

    def run_all(_):
        with fastdet.use_backend(ops.name):
            return [example.step() for example in examples]

    wanted = run_all(None)
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(run_all, range(8)):
            assert_same(got, wanted)


class Losses(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, seed):
        torch.manual_seed(seed)
        offsets, logits, *others = ssd_case(4, 8732, 8, 20)
        detections = fastdet.ops.ssd_detect(offsets, logits, others[0])
        return [*fastdet.ops.multibox_loss(offsets, logits, *others), *detections]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_in_loader_workers(start_method):
    wanted = [Losses()[seed] for seed in range(2)]  # first, so that the fork follows threaded work
    loader = DataLoader(Losses(), batch_size=None, num_workers=1, multiprocessing_context=start_method, timeout=120)
    assert_same(list(loader), wanted)


LONG_RUN = """
import resource, torch
from python_tests.ops.examples import Example
from python_tests.ops.specs import operators
torch.set_num_threads(1)
examples = [Example(name) for name in operators()]
for calls in (5_000, 100_000):
    for _ in range(calls // len(examples) + 1):
        for example in examples:
            example.step()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def test_memory_stays_flat_over_100_000_calls():
    output = subprocess.run([sys.executable, "-c", LONG_RUN], capture_output=True, text=True, check=True).stdout
    before, after = map(int, output.split())
    assert after - before < 1000  # KB: ten bytes a call
