"""Each operator on the CPU beside its peers. Every result is checked against an independent one."""

import time
from contextlib import ExitStack
from functools import lru_cache

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fastdet
from benchmarks import own
from benchmarks.agreement import PEER_SLACK
from benchmarks.ops import all_cases
from fastdet import _native
from fastdet.hardware import keep_freed_memory

# With --benchmark-disable, the results are only checked.
pytestmark = pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")

WARM_UP_CALLS = 10
WARM_UP_SECONDS = {"headline": 0.1, "sweep": 0.03}
SLOW_SECONDS = 0.1


def peers_of(case):
    return case.benchmark.peers | case.benchmark.cpu_peers


def headline_implementations(case):
    narrower = own.variants(case, "avx2") if "avx512" in _native.instruction_sets() else []
    return *own.variants(case, "fastdet"), *narrower, *peers_of(case), "reference", "compiled reference"


def sweep_implementations(case):
    return *_native.instruction_sets(), "torchvision" if "torchvision" in peers_of(case) else "reference"


def pairs(section, implementations_of):
    return [
        pytest.param(case, name, id=f"{case.name}-{name}")
        for case in all_cases(section)
        for name in implementations_of(case)
        if name not in case.too_slow
    ]


# The cases in which only the kernels run.
UNRIVALLED = [case for case in all_cases("sweep") if sweep_implementations(case)[-1] in case.too_slow]


@lru_cache(maxsize=1)
def arguments_of(case):
    return case.arguments()


@lru_cache(maxsize=2)
def answer_to(case, backend, uncut):
    return own.answer(case, backend, arguments_of(case), own.options_of(case, own.UNCUT * uncut))


def for_peer(tensor):
    """Peers get contiguous inputs, and float32 for halves, at no charge."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).contiguous()


def implementation_of(case, name, stack):
    arguments, options, peers = arguments_of(case), own.options_of(case, name), peers_of(case)
    if name in peers:
        return peers[name](*tree_map_only(torch.Tensor, for_peer, arguments), **options)
    if name == "compiled reference":
        return stack.enter_context(own.compiled_reference(case.benchmark, *arguments, **options))
    stack.enter_context(fastdet.use_backend("reference" if name == "reference" else "cpu"))
    if (instruction_set := name.removesuffix(own.UNCUT)) in _native.instruction_sets():
        _native.use_instruction_set(instruction_set)
        stack.callback(_native.use_instruction_set, _native.instruction_sets()[0])
    return own.public(case.benchmark, *arguments, **options)


def check(case, name, got):
    """Peers and the reference confirm the kernels. Where no peer's result can, the kernels answer to the reference."""
    is_peer, uncut = name in peers_of(case), name.endswith(own.UNCUT)
    if is_peer and case.ties:
        return
    vouched = (uncut or case.ties) and "reference" not in case.too_slow
    case.benchmark.check(got, answer_to(case, "reference" if vouched else "cpu", uncut), PEER_SLACK * is_peer)


@pytest.fixture(scope="module", autouse=True)
def _settle():
    """New threads can share one core for a second or so, and until they part every parallel call waits for a tick."""
    keep_freed_memory()  # or the peers' temporaries would cost them page faults in every call
    values, deadline = torch.zeros(1 << 20), time.perf_counter() + 3
    while time.perf_counter() < deadline:
        values.neg_()


def seconds_per_call(benchmark, call, warm_up_seconds):
    """The median after a warm-up, or for a slow call the best of two."""
    deadline = time.perf_counter() + warm_up_seconds
    for _ in range(WARM_UP_CALLS):
        start = time.perf_counter()
        call()
        if (end := time.perf_counter()) > deadline:
            break
    if end - start < SLOW_SECONDS:
        benchmark(call)
        return benchmark.stats["median"]
    benchmark.pedantic(call)
    return min(end - start, benchmark.stats["min"])


@pytest.fixture
def measure(benchmark, record, confirming):
    def run(section, case, name):
        with confirming(case.name, name):
            with ExitStack() as stack:
                if case.threads:
                    stack.callback(torch.set_num_threads, torch.get_num_threads())
                    torch.set_num_threads(case.threads)
                call, read = implementation_of(case, name, stack)
                got = read(call())
                benchmark.group = case.name
                # Before the check, or a peer that disagreed would drop out of the race.
                if benchmark.enabled:
                    record(section, case.name, name, seconds_per_call(benchmark, call, WARM_UP_SECONDS[section]))
            check(case, name, got)

    return run


@pytest.mark.benchmark(max_time=0.2, min_rounds=5)
@pytest.mark.parametrize(("case", "implementation"), pairs("headline", headline_implementations))
def test_headline(measure, case, implementation):
    measure("headline", case, implementation)


@pytest.mark.benchmark(max_time=0.02, min_rounds=3)
@pytest.mark.parametrize(("case", "implementation"), pairs("sweep", sweep_implementations))
def test_sweep(measure, case, implementation):
    measure("sweep", case, implementation)


@pytest.mark.parametrize("case", UNRIVALLED, ids=lambda case: case.name)
def test_spot_check(confirming, case):
    with confirming(case.name, "spot check"):
        case.benchmark.spot_check(answer_to(case, "cpu", False), *arguments_of(case), **case.options)
