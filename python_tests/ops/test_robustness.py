"""Raw entry points, threads, worker processes and long runs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

import fastdet
from python_tests.ops.support import OPERATORS, assert_same, example_step, registered_calls, ssd_case

KERNELS = ["cpu-avx2", "cpu-baseline", "triton", "cuda", "emulated"]
# The axes that no other argument pins down, by operator and argument.
FREE_AXES = {
    "box_iou": {"boxes1": [0], "boxes2": [0]},
    "encode_boxes": {"boxes": [0]},
    "decode_boxes": {"offsets": [0]},
    "match_priors": {"priors": [0]},
    "multibox_loss": {"logits": [2]},
    "multibox_loss_backward": {"logits": [2]},
    "multiclass_nms": {"scores": [2]},
    "ssd_detect": {"logits": [2]},
    "yolo_detect": {"predictions": [0]},
}


def replacements(name, device):
    """For each argument of each raw call: the operator, its name and value, and a call that replaces it."""
    for operator, arguments in registered_calls(name, device):
        for place, (parameter, value) in enumerate(zip(operator._schema.arguments, arguments, strict=True)):

            def call(other, operator=operator, before=arguments[:place], after=arguments[place + 1 :]):
                return operator(*before, other, *after)

            yield operator._opname, parameter.name, value, call


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("ops", KERNELS, indirect=True)
def test_raw_calls_refuse_shapes_that_do_not_fit(ops, name):
    for operator, argument, value, call in replacements(name, ops.device):
        if not isinstance(value, torch.Tensor):
            continue
        free = FREE_AXES.get(operator, {}).get(argument, [])
        shortened = [value.narrow(axis, 0, size - 1) for axis, size in enumerate(value.shape) if axis not in free]
        for misfit in [*shortened, value.new_empty(0)]:
            with pytest.raises((RuntimeError, ValueError, IndexError)):
                call(misfit.clone())


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("ops", KERNELS, indirect=True)
def test_raw_calls_survive_any_values(ops, name):
    """Mostly for the sanitizers. Here, the operator must still give its usual answer afterwards."""
    for _, argument, value, call in replacements(name, ops.device):
        wanted = call(value)
        if isinstance(value, torch.Tensor):
            noise = torch.randint(256, (value.nbytes,), dtype=torch.uint8, device=ops.device)
            others = [noise.view(value.dtype).view(value.shape)] if value.dtype is not torch.bool else []
        else:
            others = {float: [-1.0, 1e300, float("nan")], int: [-7, 0, 14]}.get(type(value), [])
            others = [-1, 2**40] if argument == "top_k" else others
        for other in others:
            with suppress(RuntimeError, ValueError, OverflowError):
                call(other)
        assert_same(call(value), wanted)


@pytest.mark.parametrize("ops", ["reference", "cpu-avx2", "cpu-baseline", "cuda"], indirect=True)
def test_several_threads_at_once(ops):
    steps = [example_step(name, ops.device) for name in OPERATORS]
    large = tree_map_only(torch.Tensor, lambda tensor: tensor.to(ops.device), ssd_case(8, 8732, 8, 20))
    steps += [(large, example_step("multibox_loss")[1]), (large[:3], example_step("ssd_detect")[1])]

    def run_all(_):
        with fastdet.use_backend(ops.name):
            return [step(*arguments) for arguments, step in steps]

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
from python_tests.ops.support import OPERATORS, example_step
torch.set_num_threads(1)
steps = [example_step(name) for name in OPERATORS]
for calls in (5_000, 100_000):
    for _ in range(calls // len(steps) + 1):
        for arguments, step in steps:
            step(*arguments)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def test_memory_stays_flat_over_100_000_calls():
    output = subprocess.run([sys.executable, "-c", LONG_RUN], capture_output=True, text=True, check=True).stdout
    before, after = map(int, output.split())
    assert after - before < 1000  # KB: ten bytes a call
