"""Changing the import is all that torchvision's users have to do."""

import subprocess
import sys

import pytest
import torch
import torchvision

import fastdet
from python_tests.ops.support import assert_same, clustered_boxes, random_boxes


@pytest.mark.parametrize("integers", [torch.int64, torch.int32, torch.int16], ids=str)
@pytest.mark.parametrize("fmt", ["xyxy", "xywh", "cxcywh"])
def test_integer_boxes(ops, integers, fmt):
    first, second = ((random_boxes(count) * 999).to(integers) for count in (9, 20))
    torch.testing.assert_close(ops.box_iou(first, second, fmt), torchvision.ops.box_iou(first, second, fmt))


@pytest.mark.parametrize("floats", [torch.float32, torch.float64, torch.float16], ids=str)
def test_floating_ids(ops, floats):
    boxes, scores, groups = clustered_boxes(90, 4), torch.rand(90), torch.randint(5, (90,))
    ids = torch.tensor([0.0, -0.0, 0.25, 0.5, -7], dtype=floats)[groups]
    wanted = torchvision.ops.boxes._batched_nms_vanilla(boxes, scores, ids, 0.5)
    assert_same(ops.batched_nms(boxes, scores, ids, 0.5), wanted)


def test_empty_tensors_of_one_dimension(ops):
    nothing = torch.empty(0)
    wanted = torchvision.ops.batched_nms(nothing, nothing, nothing, 0.5)
    assert_same(ops.batched_nms(nothing, nothing, nothing, 0.5), wanted)
    assert_same(ops.nms(nothing, nothing, 0.5), wanted)
    assert ops.box_iou(nothing, random_boxes(3), "xywh").shape == (0, 3)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
def test_other_formats_script(fmt):
    boxes = random_boxes(9)
    wanted = torchvision.ops.box_iou(boxes, boxes, fmt)
    torch.testing.assert_close(torch.jit.script(fastdet.ops.box_iou)(boxes, boxes, fmt), wanted)


# A process of its own, because TorchScript keeps whatever it has compiled for a class.
FASTER_RCNN = """
import torch, torchvision, fastdet.ops
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator

def build():
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, stride=8))
    backbone.out_channels = 8
    anchors = AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    pool = torchvision.ops.MultiScaleRoIAlign(["0"], 3, 2)
    return FasterRCNN(backbone, 4, 96, 96, rpn_anchor_generator=anchors, box_roi_pool=pool)

def losses(model):
    torch.manual_seed(1)
    return model.train()(images, targets)

images = [torch.rand(3, 96, 96)]
targets = [{"boxes": torch.tensor([[10.0, 10, 40, 50], [50, 40, 90, 70]]), "labels": torch.tensor([1, 3])}]
wanted_detections, wanted_losses = build().eval()(images), losses(build())
assert len(wanted_detections[0]["boxes"]) > 10
for name in ("nms", "batched_nms", "box_iou"):
    setattr(torchvision.ops.boxes, name, getattr(fastdet.ops, name))
script = torch.jit.script(build())
graph = str(script.inlined_graph)
assert "fastdet::nms" in graph and "fastdet::box_iou" in graph and "torchvision::nms" not in graph
torch.testing.assert_close(script.eval()(images)[1], wanted_detections)
torch.testing.assert_close(losses(script)[0], wanted_losses)
"""


def test_faster_rcnn_scripts_with_our_operators():
    subprocess.run([sys.executable, "-c", FASTER_RCNN], check=True)
