"""Each operator on a GPU beside its peers: wall time per eager call, and our time when replayed from a CUDA graph."""

import statistics
from contextlib import nullcontext
from functools import lru_cache

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fastdet
from benchmarks import fastdet_entrants, torchvision_peers
from benchmarks.agreement import PEER_SLACK, assert_agree
from benchmarks.gpu.cases import HEADLINE, OTHERS

OURS = ("cuda", "triton")
WAITS_FOR_THE_HOST = ("nms", "batched_nms")
# A graph holds one call on each of several copies of the inputs, so that large ones cannot stay in the cache.
REPLAY_COPIES, REPLAY_BYTES = 8, 1 << 30


def peers_of(operator):
    peers = {"torchvision": getattr(torchvision_peers, operator, None)}
    if operator == "mine_hard_negatives":
        peers["torch.topk"] = torchvision_peers.mine_with_topk
    return {name: peer for name, peer in peers.items() if peer}


def entrants_of(case):
    yield from [*OURS, *peers_of(case.operator), "reference"]
    if "top_k" in case.options:
        yield "cuda without top_k"
    if case in HEADLINE and case.operator in fastdet_entrants.DENSE:
        yield "compiled reference"


@lru_cache(maxsize=1)
def arguments_of(case):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, case.arguments())


def answer_to(case, backend, options):
    with fastdet.use_backend(backend):
        entrant = fastdet_entrants.public(case.operator, *arguments_of(case), **options)
        return entrant.read(entrant.call())


def bytes_in(*values):
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))


def replay_seconds(case, options, moved_bytes):
    copies = min(REPLAY_COPIES, 1 + REPLAY_BYTES // moved_bytes)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        inputs = [tree_map_only(torch.Tensor, torch.clone, arguments_of(case)) for _ in range(copies)]
        entrants = [fastdet_entrants.public(case.operator, *arguments, **options) for arguments in inputs]
    with torch.cuda.graph(graph, stream=stream):
        results = [entrant.call() for entrant in entrants]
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
        for name in entrants_of(case)
        if name not in case.too_slow
    ],
)
def test_operator(benchmark, record, case, name):
    backend, peers, arguments = name.split()[0], peers_of(case.operator), arguments_of(case)
    options = {} if name.endswith("without top_k") else case.options
    with fastdet.use_backend(backend) if backend in (*OURS, "reference") else nullcontext():
        if name in peers:
            entrant = peers[name](*arguments, **options)
        elif name == "compiled reference":
            entrant = fastdet_entrants.compiled_reference(case.operator, *arguments)
        else:
            entrant = fastdet_entrants.public(case.operator, *arguments, **options)
        result = entrant.call()
        if not (case.ties and name in peers):
            # The cuda backend vouches for the others, and the reference, or else Triton, for it.
            witness = "cuda" if backend != "cuda" else "triton" if "reference" in case.too_slow else "reference"
            wanted = answer_to(case, witness, options)
            assert_agree(case.operator, entrant.read(result), wanted, PEER_SLACK if name in peers else 0)

        stream = torch.cuda.current_stream()

        def call_and_wait():
            entrant.call()
            stream.synchronize()

        benchmark.group = case.name
        benchmark(call_and_wait)
        if not benchmark.stats:
            return
        record("wall", case.name, name, benchmark.stats["median"])
        if backend in OURS and case.operator not in WAITS_FOR_THE_HOST:
            record("replay", case.name, "bytes", moved_bytes := bytes_in(arguments, result))
            record("replay", case.name, name, replay_seconds(case, options, moved_bytes))
