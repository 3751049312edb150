"""The CPU libraries beyond torchvision, each in its best form. They come with the `bench` extra.

Each function takes the arguments of fastdet's operator, converts them, and returns an `Entrant`.
"""

import os
import sys

import numpy as np
import pytest
import torch

from benchmarks.entrant import Entrant

# Both libraries report to their makers by default, from the moment that they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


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
    return Entrant(lambda: nms(boxes, scores, iou_threshold, 0.0), _indices)


def powerboxes_iou(boxes1, boxes2, function="iou_distance"):
    distance = getattr(pytest.importorskip("powerboxes"), function)
    boxes1, boxes2 = boxes1.numpy(), boxes2.numpy()
    return Entrant(lambda: distance(boxes1, boxes2), lambda result: torch.from_numpy(1 - result))


def lsnms_nms(boxes, scores, iou_threshold, idxs=None):
    nms = pytest.importorskip("lsnms").nms
    boxes, scores, idxs = boxes.numpy(), scores.numpy(), None if idxs is None else idxs.numpy()
    return Entrant(lambda: nms(boxes, scores, iou_threshold, class_ids=idxs), _indices)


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
    return Entrant(lambda: session.run(None, feed), lambda result: _by_score(result[0], scores))


def _openvino(build, arrays, read):
    """Compile `build(opset, *parameters)`, which returns outputs, and bind the arrays to it without a copy."""
    openvino = pytest.importorskip("openvino")
    parameters = [openvino.opset13.parameter(array.shape, np.float32) for array in arrays]
    model = openvino.Model(build(openvino.opset13, *parameters), parameters)
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, openvino.Tensor(array, shared_memory=True))
    return Entrant(
        lambda: request.infer(share_outputs=True),
        lambda outputs, alive=arrays: read(*[output.copy() for output in outputs.to_tuple()]),
    )


def openvino_nms(boxes, scores, iou_threshold, idxs=None):
    def build(opset, *inputs):
        settings = np.int64(len(boxes)), np.float32(iou_threshold), np.float32(0)
        return [
            opset.non_max_suppression(
                *inputs, *map(opset.constant, settings), sort_result_descending=idxs is not None
            ).output(0)
        ]

    by_class = _scores_by_class(scores, torch.zeros(len(scores)) if idxs is None else idxs)
    return _openvino(build, [boxes[None].numpy(), by_class], lambda triples: _by_score(triples, scores))


def _detections(rows):
    """From rows of label, score and corners."""
    rows = torch.from_numpy(rows)
    rows = rows[rows[:, 1].argsort(descending=True, stable=True)]
    return {"boxes": rows[:, 2:], "scores": rows[:, 1], "labels": rows[:, 0].long()}


def openvino_multiclass_nms(boxes, scores, top_k):
    def build(opset, *inputs):
        thresholds = {"iou_threshold": 0.45, "score_threshold": 0.01}
        node = opset.multiclass_nms(*inputs, **thresholds, nms_top_k=top_k, keep_top_k=200)
        return [node.output(0), node.output(2)]

    def read(rows, counts):
        return [_detections(image[:count]) for image, count in zip(np.split(rows, len(boxes)), counts, strict=True)]

    return _openvino(build, [boxes.numpy(), scores.mT.contiguous().numpy()], read)


def openvino_ssd_detect(offsets, logits, priors, top_k):
    corners = torch.cat([priors[:, :2] - priors[:, 2:] / 2, priors[:, :2] + priors[:, 2:] / 2], dim=1)
    variances = torch.tensor([0.1, 0.1, 0.2, 0.2]).expand_as(corners)
    settings = {
        "background_label_id": 0,
        "top_k": top_k,
        "keep_top_k": [200],
        "code_type": "caffe.PriorBoxParameter.CENTER_SIZE",
        "nms_threshold": 0.45,
        "confidence_threshold": 0.01,
        "normalized": True,
    }

    def build(opset, offsets, logits):
        scores = opset.reshape(opset.softmax(logits, 2), [0, -1], special_zero=True)
        proposals = opset.constant(torch.stack([corners, variances]).view(1, 2, -1).numpy())
        return [opset.detection_output(offsets, scores, proposals, settings).output(0)]

    def read(rows):
        rows = rows.reshape(-1, 7) - np.float32([0, 1, 0, 0, 0, 0, 0])
        rows = rows[np.cumsum(rows[:, 0] < 0) == 0]  # image -1 ends the list
        return [_detections(rows[rows[:, 0] == image, 1:]) for image in range(len(logits))]

    return _openvino(build, [offsets.flatten(1).numpy(), logits.numpy()], read)
