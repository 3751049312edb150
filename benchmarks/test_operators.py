"""Each operator on the CPU beside its peers. Every entrant's result is checked before it is timed."""

import time
from contextlib import ExitStack
from functools import lru_cache, partial

import pytest
import torch

import fastdet
from benchmarks import cpu_peers, fastdet_entrants, torchvision_peers
from benchmarks.agreement import PEER_SLACK, assert_agree
from benchmarks.cases import HEADLINE, SWEEP
from fastdet import _native

WARM_UP_CALLS = 10
WARM_UP_SECONDS = {"headline": 1.0, "sweep": 0.1}
NMS_PEERS = {
    "OpenVINO": cpu_peers.openvino_nms,
    "ONNX Runtime": cpu_peers.onnxruntime_nms,
    "lsnms": cpu_peers.lsnms_nms,
}
OTHER_PEERS = {
    "nms": NMS_PEERS
    | {
        "powerboxes": cpu_peers.powerboxes_nms,
        "powerboxes R-tree": partial(cpu_peers.powerboxes_nms, function="rtree_nms"),
    },
    "batched_nms": {
        name: lambda boxes, scores, idxs, threshold, peer=peer: peer(boxes, scores, threshold, idxs)
        for name, peer in NMS_PEERS.items()
    },
    "box_iou": {
        "powerboxes": cpu_peers.powerboxes_iou,
        "powerboxes parallel": partial(cpu_peers.powerboxes_iou, function="parallel_iou_distance"),
    },
    "mine_hard_negatives": {"torch.topk": torchvision_peers.mine_with_topk},
    "ssd_detect": {"OpenVINO": cpu_peers.openvino_ssd_detect},
    "multiclass_nms": {"OpenVINO": cpu_peers.openvino_multiclass_nms},
}


def peers_of(operator):
    torchvision = getattr(torchvision_peers, operator, None)
    return ({"torchvision": torchvision} if torchvision else {}) | OTHER_PEERS.get(operator, {})


def headline_entrants(case):
    yield from [
        "fastdet",
        *["fastdet without top_k"] * ("top_k" in case.options),
        *peers_of(case.operator),
        "reference",
    ]
    if case.operator in fastdet_entrants.DENSE:
        yield "compiled reference"


def sweep_entrants(case):
    return *_native.instruction_sets(), "torchvision" if "torchvision" in peers_of(case.operator) else "reference"


def pairs(cases, entrants_of):
    return [
        pytest.param(case, name, id=f"{case.name}-{name}")
        for case in cases
        for name in entrants_of(case)
        if name not in case.too_slow
    ]


@lru_cache(maxsize=1)
def arguments_of(case):
    return case.arguments()


@lru_cache(maxsize=1)
def answer_to(case, backend, **options):
    with fastdet.use_backend(backend):
        entrant = fastdet_entrants.public(case.operator, *arguments_of(case), **options)
        return entrant.read(entrant.call())


def for_peer(value):
    """Peers get contiguous inputs, and float32 for halves, at no charge."""
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).contiguous()


def checked_entrant(case, name, stack):
    arguments, options, peers = arguments_of(case), case.options, peers_of(case.operator)
    if name == "fastdet without top_k":
        options = {}
    # The reference vouches for the kernels where no peer's result will, and they for everything else.
    vouched = name == "fastdet without top_k" or (case.ties and name not in peers)
    wanted = answer_to(case, "reference" if vouched else "cpu", **options)
    if name in peers:
        entrant = peers[name](*map(for_peer, arguments), **options)
    elif name == "compiled reference":
        entrant = fastdet_entrants.compiled_reference(case.operator, *arguments)
    else:
        stack.enter_context(fastdet.use_backend("reference" if name == "reference" else "cpu"))
        if name in _native.instruction_sets():
            _native.use_instruction_set(name)
            stack.callback(_native.use_instruction_set, _native.instruction_sets()[0])
        entrant = fastdet_entrants.public(case.operator, *arguments, **options)
    got = entrant.read(entrant.call())
    if not (case.ties and name in peers):
        assert_agree(case.operator, got, wanted, PEER_SLACK if name in peers else 0)
    return entrant


@pytest.fixture(scope="module", autouse=True)
def _spread_threads():
    """New threads can share one core for a second or so, and until they part every parallel call waits for a tick."""
    values, deadline = torch.zeros(1 << 20), time.perf_counter() + 3
    while time.perf_counter() < deadline:
        values.neg_()


def warm_up(entrant, seconds):
    """Let threads and memory settle: a virtual machine can take several calls to back a large output with pages."""
    deadline = time.perf_counter() + seconds
    for _ in range(WARM_UP_CALLS):
        if time.perf_counter() < deadline:
            entrant.call()


def measure(benchmark, record, section, case, name):
    with ExitStack() as stack:
        if case.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(case.threads)
        entrant = checked_entrant(case, name, stack)
        warm_up(entrant, WARM_UP_SECONDS[section])
        benchmark.group = case.name
        benchmark(entrant.call)
    if benchmark.stats:
        record(section, case.name, name, benchmark.stats["median"])


@pytest.mark.benchmark(max_time=0.3, min_rounds=5)
@pytest.mark.parametrize(("case", "entrant"), pairs(HEADLINE, headline_entrants))
def test_headline(benchmark, record, case, entrant):
    measure(benchmark, record, "headline", case, entrant)


@pytest.mark.benchmark(max_time=0.03, min_rounds=3)
@pytest.mark.parametrize(("case", "entrant"), pairs(SWEEP, sweep_entrants))
def test_sweep(benchmark, record, case, entrant):
    measure(benchmark, record, "sweep", case, entrant)
