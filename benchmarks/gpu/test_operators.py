"""Each operator on a GPU beside its peers: wall time per eager call, and our time when replayed from a CUDA graph."""

import statistics
from contextlib import ExitStack
from functools import lru_cache

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fastdet
from benchmarks import own
from benchmarks.agreement import PEER_SLACK
from benchmarks.ops import all_cases

OURS = ("cuda", "triton")
HEADLINE, OTHERS = all_cases("gpu_headline"), all_cases("gpu_others")
# A graph holds one call on each of several copies of the inputs, so that large ones cannot stay in the cache.
REPLAY_COPIES, REPLAY_BYTES = 8, 1 << 30


def implementations_of(case):
    compiled = ["compiled reference"] if case in HEADLINE else []
    return *own.variants(case, "cuda"), "triton", *case.benchmark.peers, "reference", *compiled


@lru_cache(maxsize=1)
def arguments_of(case):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, case.arguments())


def bytes_in(*values):
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))


def replay_seconds(case, options, moved_bytes):
    copies = min(REPLAY_COPIES, 1 + REPLAY_BYTES // moved_bytes)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        inputs = [tree_map_only(torch.Tensor, torch.clone, arguments_of(case)) for _ in range(copies)]
        implementations = [own.public(case.benchmark, *arguments, **options) for arguments in inputs]
    with torch.cuda.graph(graph, stream=stream):
        results = [implementation.call() for implementation in implementations]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(22)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1000 / len(results)


@pytest.mark.benchmark(max_time=0.1, min_rounds=7, warmup=True, warmup_iterations=3, disable_gc=True)
@pytest.mark.parametrize(
    ("case", "name"),
    [
        pytest.param(case, name, id=f"{case.name}-{name}")
        for case in HEADLINE + OTHERS
        for name in implementations_of(case)
        if name not in case.too_slow
    ],
)
def test_operator(benchmark, record, case, name):
    backend, peers, arguments = name.removesuffix(own.UNCUT), case.benchmark.peers, arguments_of(case)
    options = own.options_of(case, name)
    with ExitStack() as stack:
        if name in peers:
            implementation = peers[name](*arguments, **options)
        elif name == "compiled reference":
            implementation = stack.enter_context(own.compiled_reference(case.benchmark, *arguments, **options))
        else:
            stack.enter_context(fastdet.use_backend(backend))
            implementation = own.public(case.benchmark, *arguments, **options)
        result = implementation.call()
        if not (case.ties and name in peers):
            # The cuda backend vouches for the others, and the reference, or else Triton, for it.
            witness = "cuda" if backend != "cuda" else "triton" if "reference" in case.too_slow else "reference"
            wanted = own.answer(case, witness, arguments, options)
            case.benchmark.check(implementation.read(result), wanted, PEER_SLACK if name in peers else 0)

        stream = torch.cuda.current_stream()

        def call_and_wait():
            implementation.call()
            stream.synchronize()

        benchmark.group = case.name
        benchmark(call_and_wait)
        if not benchmark.stats:
            return
        record("wall", case.name, name, benchmark.stats["median"])
        if backend in OURS and not case.benchmark.waits_for_gpu:
            record("replay", case.name, "bytes", moved_bytes := bytes_in(arguments, result))
            record("replay", case.name, name, replay_seconds(case, options, moved_bytes))
