"""Operators in a user's own network export as standard ONNX, and ONNX Runtime gives their results."""

import io

import pytest
import torch

import fastdet
from python_tests.ops.examples import Example
from python_tests.ops.specs import Sizes, call, operators
from python_tests.ops.support import INF, NAN, assert_same, random_priors
from python_tests.ops.test_tracing import Module

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def in_onnx_runtime(module, tensors, dynamo=True, axes=None):
    """`axes` gives each tensor's axes of any size."""
    names, axes = [f"input{place}" for place in range(len(tensors))], axes or [[]] * len(tensors)
    options = {"input_names": names, "opset_version": 18, "dynamo": dynamo, "verbose": False}
    if dynamo:
        shapes = torch.export.ShapesCollection()
        for tensor, own in zip(tensors, axes, strict=True):
            shapes[tensor] = dict.fromkeys(own, torch.export.Dim.DYNAMIC)
        shapes = shapes.dynamic_shapes(module, (*tensors,))
        model = torch.onnx.export(module.eval(), (*tensors,), dynamic_shapes=shapes, **options).model_proto
    else:
        file = io.BytesIO()
        torch.onnx.export(module.eval(), (*tensors,), file, dynamic_axes=dict(zip(names, axes, strict=True)), **options)
        model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(*tensors):
        feed = {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return run


each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


@each_exporter
@pytest.mark.parametrize("name", operators(onnx=True))
def test_other_inputs_of_other_sizes(name, dynamo):
    example, larger = Example(name), Example(name, sizes=Sizes(batch=3, rows=83))
    axes = [
        [axis for axis, size in enumerate(tensor.shape) if size != other.shape[axis]]
        for tensor, other in zip(example.tensors, larger.tensors, strict=True)
    ]
    run = in_onnx_runtime(Module(example.function), example.tensors, dynamo, axes)
    torch.testing.assert_close(run(*larger.tensors), example.function(*larger.tensors))


def test_a_mean_in_float64_stays_so():
    boxes = Example("distance_box_iou_loss").tensors[:2]
    example = Example("distance_box_iou_loss", call=call(*[tensor.double() for tensor in boxes], reduction="mean"))
    run = in_onnx_runtime(Module(example.function), example.tensors, dynamo=False)
    torch.testing.assert_close(run(*example.tensors), example.function(*example.tensors))


def awkward_boxes(*shape):
    """With exact ties in IoU, and some that are empty, inverted or not finite."""
    corners = torch.randint(30, (*shape, 2)).float()
    boxes = torch.cat([corners, corners + torch.randint(-3, 15, (*shape, 2))], dim=-1)
    boxes[..., 1::20, 2], boxes[..., 7::20, 1] = INF, NAN
    return boxes


@pytest.mark.parametrize(
    ("rows", "classes", "options"),
    [
        (300, 4, {"max_detections": 50}),
        (300, 1, {"max_detections": 400, "iou_threshold": 0}),
        (2, 2, {"max_detections": 10, "top_k": 2**40}),
        (90, 3, {"top_k": 9, "score_threshold": -INF}),
        (90, 3, {"class_agnostic": True, "top_k": 30}),
        (90, 3, {"best_class_only": True, "fmt": "cxcywh", "max_candidates": 40}),
        (90, 5, {"max_candidates": 150, "top_k": 28}),
    ],
)
def test_detection_with_ties_and_broken_boxes(rows, classes, options):
    scores = torch.randint(-2, 9, (3, rows, classes)) / 8
    scores[1] = 0.25  # not above the threshold
    scores[0, ::9, 0] = NAN
    options = {"score_threshold": 0.25, "iou_threshold": 0.5} | options
    boxes = awkward_boxes(3, rows, classes) if classes == 5 else awkward_boxes(3, rows)
    example = Example("multiclass_nms", call=call(boxes, scores, **options))
    run = in_onnx_runtime(Module(example.function), example.tensors)
    assert_same(run(*example.tensors), example.function(*example.tensors))


@each_exporter
@pytest.mark.parametrize("ids", [torch.tensor([-7, 0, 2**40]), torch.tensor([0.5, 0.0, 3.0])], ids=["int64", "float32"])
def test_nms_with_ties_broken_boxes_and_no_boxes(dynamo, ids):
    scores = torch.tensor([-INF, -1, 0, 0.5, INF, NAN])[torch.randint(6, (200,))]
    example = Example("batched_nms", call=call(awkward_boxes(200), scores, ids[torch.randint(3, (200,))], 0.25))
    run = in_onnx_runtime(Module(example.function), example.tensors, dynamo, [[0]] * 3)
    for count in (200, 1, 0):
        tensors = [tensor[:count] for tensor in example.tensors]
        assert_same(run(*tensors), example.function(*tensors))


def test_offsets_that_are_not_finite_give_no_detection():
    example = Example("ssd_detect")
    run = in_onnx_runtime(Module(example.function), example.tensors)
    for column in range(4):
        example.tensors[0][0, column::8, column] = NAN
        example.tensors[0][1, column::8, column] = INF
    torch.testing.assert_close(run(*example.tensors), example.function(*example.tensors))


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Conv2d(3, 4 + 5, 8, stride=8)
        self.register_buffer("priors", random_priors(64))

    def forward(self, images):
        outputs = 4 * self.head(images).flatten(2).transpose(1, 2)
        return fastdet.ops.ssd_detect(outputs[..., :4], outputs[..., 4:], self.priors, score_threshold=0.3)


@each_exporter
def test_a_network_that_ends_in_ssd_detect(dynamo):
    network, images = Network(), torch.randn(5, 3, 64, 64)
    run = in_onnx_runtime(network, [torch.zeros(2, 3, 64, 64)], dynamo, [[0]])
    wanted = network(images)
    assert wanted.counts.min() > 10
    torch.testing.assert_close(run(images), tuple(wanted))
