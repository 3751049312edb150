from functools import partial

import numpy as np
import pytest
import torch
import torchvision

from benchmarks import spot_checks
from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation
from benchmarks.inputs import ARRANGEMENTS, seed
from benchmarks.peers import openvino_model

QUADRATIC = ("torchvision", "reference", "compiled reference", "ONNX Runtime", "OpenVINO", "powerboxes")
NO_REFERENCE = ("reference", "compiled reference")


def nms_inputs(count, arrangement="clustered", iou_threshold=0.5, equal_scores=False):
    """Scores are distinct unless all are equal, because peers order ties differently."""
    seed()
    scores = torch.full((count,), 0.5) if equal_scores else (torch.randperm(count) + 0.5) / count
    return ARRANGEMENTS[arrangement](count), scores, iou_threshold


def batched_nms_inputs(count, classes, arrangement="clustered"):
    boxes, scores, iou_threshold = nms_inputs(count, arrangement)
    return boxes, scores, torch.randint(classes, (count,)), iou_threshold


def torchvision_nms(boxes, scores, iou_threshold):
    return Implementation(lambda: torchvision.ops.nms(boxes, scores, iou_threshold))


def torchvision_batched_nms(boxes, scores, idxs, iou_threshold):
    return Implementation(lambda: torchvision.ops.batched_nms(boxes, scores, idxs, iou_threshold))


def _indices(kept):
    return torch.from_numpy(np.asarray(kept).astype(np.int64))


def _scores_by_class(scores, idxs):
    """`[1,C,N]` with 0 where a box is not of that class."""
    return (scores * (idxs == torch.arange(int(idxs.max()) + 1)[:, None]))[None].numpy()


def _by_score(triples, scores):
    kept = _indices(triples[:, 2])
    kept = kept[kept >= 0]
    return kept[scores[kept].argsort(descending=True, stable=True)]


def powerboxes_nms(boxes, scores, iou_threshold, function="nms"):
    nms = getattr(pytest.importorskip("powerboxes"), function)
    boxes, scores = boxes.numpy(), scores.double().numpy()
    return Implementation(lambda: nms(boxes, scores, iou_threshold, 0.0), _indices)


def lsnms_nms(boxes, scores, iou_threshold, idxs=None):
    nms = pytest.importorskip("lsnms").nms
    boxes, scores, idxs = boxes.numpy(), scores.numpy(), None if idxs is None else idxs.numpy()
    return Implementation(lambda: nms(boxes, scores, iou_threshold, class_ids=idxs), _indices)


def onnxruntime_nms(boxes, scores, iou_threshold, idxs=None):
    runtime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")
    from onnx import TensorProto, numpy_helper

    by_class = _scores_by_class(scores, torch.zeros(len(scores)) if idxs is None else idxs)
    feed = {"boxes": boxes[None].numpy(), "scores": by_class}
    settings = {"most": np.int64([len(boxes)]), "iou": np.float32([iou_threshold]), "least": np.float32([0])}
    graph = helper.make_graph(
        [helper.make_node("NonMaxSuppression", [*feed, *settings], ["kept"])],
        "nms",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, value.shape) for name, value in feed.items()],
        [helper.make_tensor_value_info("kept", TensorProto.INT64, [None, 3])],
        [numpy_helper.from_array(value, name) for name, value in settings.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return Implementation(lambda: session.run(None, feed), lambda result: _by_score(result[0], scores))


def openvino_nms(boxes, scores, iou_threshold, idxs=None):
    def build(opset, *inputs):
        settings = np.int64(len(boxes)), np.float32(iou_threshold), np.float32(0)
        return [
            opset.non_max_suppression(
                *inputs, *map(opset.constant, settings), sort_result_descending=idxs is not None
            ).output(0)
        ]

    by_class = _scores_by_class(scores, torch.zeros(len(scores)) if idxs is None else idxs)
    return openvino_model(build, [boxes[None].numpy(), by_class], lambda triples: _by_score(triples, scores))


def batched(peer):
    return lambda boxes, scores, idxs, iou_threshold: peer(boxes, scores, iou_threshold, idxs)


def assert_keep_alike(got, wanted, slack):
    if slack:
        assert len(set(got.tolist()) ^ set(wanted.tolist())) <= slack * len(wanted)
    else:
        assert torch.equal(got, wanted)


def boxes(*sizes, **settings):
    return partial(nms_inputs, *sizes, **settings)


def in_classes(count, classes, **settings):
    return Case(f"{count:,} in {classes:,} classes", partial(batched_nms_inputs, count, classes), **settings)


CPU_PEERS = {"OpenVINO": openvino_nms, "ONNX Runtime": onnxruntime_nms, "lsnms": lsnms_nms}
GPU_GOALS = {
    1000: {"goal": 2, "goal_peer": "torchvision"},
    10_000: {"goal": 3, "goal_peer": "torchvision"},
    100_000: {"goal": 10, "goal_peer": "torchvision", "too_slow": NO_REFERENCE},
}

BENCHMARKS = [
    Benchmark(
        "nms",
        peers={"torchvision": torchvision_nms},
        cpu_peers=CPU_PEERS
        | {"powerboxes": powerboxes_nms, "powerboxes R-tree": partial(powerboxes_nms, function="rtree_nms")},
        check=assert_keep_alike,
        spot_check=spot_checks.greedy,
        waits_for_gpu=True,
        headline=[
            Case("100 boxes", boxes(100, "sparse"), goal=3, goal_peer="torchvision"),
            Case("1,000 clustered", boxes(1000), goal=2.5),
            Case("10,000 clustered", boxes(10_000), goal=6),
            Case("10,000 sparse", boxes(10_000, "sparse"), goal=8),
            Case("100,000 sparse", boxes(100_000, "sparse"), goal=15, too_slow=QUADRATIC),
        ],
        typical=Case("3,000", boxes(3000)),
        sweep=[
            *(Case(f"{count:,} boxes", boxes(count)) for count in (1, 10, 100, 1000, 10_000)),
            Case("100,000 on 20 objects", boxes(100_000, "few objects")),
            Case("1,000,000 sparse", boxes(1_000_000, "sparse"), too_slow=QUADRATIC),
            *(Case(f"5,000 {kind}", boxes(5000, kind)) for kind in ARRANGEMENTS),
            *(
                Case(f"100,000 {kind}", boxes(100_000, kind), too_slow=QUADRATIC)
                for kind in ("thin strips", "mixed sizes", "dense")
            ),
            *(
                Case(f"5,000 {kind}, threshold {threshold}", boxes(5000, kind, threshold))
                for threshold in (0.0, 0.1, 0.9)
                for kind in ("dense", "giant among tiny")
            ),
            Case("5,000 of equal score", boxes(5000, equal_scores=True), ties=True),
        ],
        memory=[Case("1,000,000 sparse", boxes(1_000_000, "sparse"), most_bytes=100e6, warm_up=boxes(2, "sparse"))],
        gpu_headline=[
            Case(f"{count:,} {kind}", boxes(count, kind), **goal)
            for count, goal in GPU_GOALS.items()
            for kind in ("clustered", "sparse", "dense")
        ],
        gpu_others=[
            Case("100 boxes", boxes(100, "sparse")),
            Case("1,000,000 sparse", boxes(1_000_000, "sparse"), too_slow=QUADRATIC),
            *(
                Case(f"30,000 {kind}", boxes(30_000, kind), too_slow=NO_REFERENCE)
                for kind in ("few objects", "identical", "mixed sizes", "giant among tiny", "thin strips")
            ),
        ],
    ),
    Benchmark(
        "batched_nms",
        peers={"torchvision": torchvision_batched_nms},
        cpu_peers={name: batched(peer) for name, peer in CPU_PEERS.items()},
        check=assert_keep_alike,
        spot_check=spot_checks.greedy,
        waits_for_gpu=True,
        headline=[in_classes(5000, 80, goal=10)],
        typical=Case("5,000", partial(batched_nms_inputs, 5000, 80)),
        sweep=[in_classes(*sizes) for sizes in ((1, 1), (100, 80), (5000, 1), (5000, 1203), (50_000, 80))],
        gpu_headline=[in_classes(count, 80, **goal) for count, goal in GPU_GOALS.items()],
    ),
]
