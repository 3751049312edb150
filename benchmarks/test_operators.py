"""Each operator on the CPU beside its peers. Every result is checked before it is timed."""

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

WARM_UP_CALLS = 10
WARM_UP_SECONDS = {"headline": 1.0, "sweep": 0.1}
# A call that takes this long is timed only a few times.
SLOW_SECONDS, SLOW_ROUNDS = 0.3, 3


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


@lru_cache(maxsize=1)
def arguments_of(case):
    return case.arguments()


@lru_cache(maxsize=2)
def answer_to(case, backend, uncut):
    return own.answer(case, backend, arguments_of(case), own.options_of(case, own.UNCUT * uncut))


def for_peer(tensor):
    """Peers get contiguous inputs, and float32 for halves, at no charge."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).contiguous()


def checked_implementation(case, name, stack):
    arguments, options, peers = arguments_of(case), own.options_of(case, name), peers_of(case)
    uncut = name.endswith(own.UNCUT)
    # The reference vouches for the kernels where no peer's result will, and they for everything else.
    vouched = (uncut or case.ties) and name not in peers and "reference" not in case.too_slow
    wanted = answer_to(case, "reference" if vouched else "cpu", uncut)
    if name in peers:
        implementation = peers[name](*tree_map_only(torch.Tensor, for_peer, arguments), **options)
    elif name == "compiled reference":
        implementation = stack.enter_context(own.compiled_reference(case.benchmark, *arguments, **options))
    else:
        stack.enter_context(fastdet.use_backend("reference" if name == "reference" else "cpu"))
        if (instruction_set := name.removesuffix(own.UNCUT)) in _native.instruction_sets():
            _native.use_instruction_set(instruction_set)
            stack.callback(_native.use_instruction_set, _native.instruction_sets()[0])
        implementation = own.public(case.benchmark, *arguments, **options)
    got = implementation.read(implementation.call())
    if not (case.ties and name in peers):
        case.benchmark.check(got, wanted, PEER_SLACK if name in peers else 0)
    return implementation


@pytest.fixture(scope="module", autouse=True)
def _spread_threads():
    """New threads can share one core for a second or so, and until they part every parallel call waits for a tick."""
    values, deadline = torch.zeros(1 << 20), time.perf_counter() + 3
    while time.perf_counter() < deadline:
        values.neg_()


def warm_up(call, seconds):
    """Returns the last call's time. A virtual machine can take several calls to back a large output with pages."""
    deadline = time.perf_counter() + seconds
    for _ in range(WARM_UP_CALLS):
        start = time.perf_counter()
        call()
        if (end := time.perf_counter()) > deadline:
            break
    return end - start


def measure(benchmark, record, section, case, name):
    with ExitStack() as stack:
        if case.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(case.threads)
        call = checked_implementation(case, name, stack).call
        benchmark.group = case.name
        if warm_up(call, WARM_UP_SECONDS[section]) > SLOW_SECONDS:
            benchmark.pedantic(call, rounds=SLOW_ROUNDS)
        else:
            benchmark(call)
    if benchmark.stats:
        record(section, case.name, name, benchmark.stats["median"])


@pytest.mark.benchmark(max_time=0.3, min_rounds=5)
@pytest.mark.parametrize(("case", "implementation"), pairs("headline", headline_implementations))
def test_headline(benchmark, record, case, implementation):
    measure(benchmark, record, "headline", case, implementation)


@pytest.mark.benchmark(max_time=0.03, min_rounds=3)
@pytest.mark.parametrize(("case", "implementation"), pairs("sweep", sweep_implementations))
def test_sweep(benchmark, record, case, implementation):
    measure(benchmark, record, "sweep", case, implementation)
