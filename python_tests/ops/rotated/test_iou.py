import io
import math
from functools import cache

import cv2
import pytest
import torch
import torchvision

import fastdet
from python_tests.ops.examples import Example
from python_tests.ops.rotated.spec import SPECS, all_pairs, corners_of, polygon_ious, rotated_boxes
from python_tests.ops.support import INF, NAN, assert_same, reference
from python_tests.ops.test_tracing import Module
from python_tests.test_docs import ROOT, blocks_of


def paired(ops, first, second):
    return ops.box_iou(first[:, None], second[:, None], "cxcywhr").flatten()


def test_by_hand(ops, dtype):
    cases = [
        ([0, 0, 2, 2, 45], 1 / math.sqrt(2)),  # they share a regular octagon
        ([1, 0, 2, 2, 270], 1 / 3),
        ([0, 0, 1, 0.5, 17], 1 / 8),
        ([0, 0, 8, 4, -100], 1 / 8),
        ([1, 1, math.sqrt(2), math.sqrt(2), 45], 1 / 11),
        # Anticlockwise with y down, so the first runs along a diagonal and the second misses the square.
        ([2, -2, 20, math.sqrt(2), 45], 3 / (1 + 20 * math.sqrt(2))),
        ([2, -2, 20, math.sqrt(2), -45], 0),
    ]
    boxes, wanted = (torch.tensor(column, dtype=dtype) for column in zip(*cases, strict=True))
    square = torch.tensor([[0, 0, 2, 2, 0]], dtype=dtype)
    torch.testing.assert_close(ops.box_iou(square, boxes, "cxcywhr")[0], wanted)
    torch.testing.assert_close(ops.box_iou(boxes, square, "cxcywhr")[:, 0], wanted)


def test_pairs_from_other_libraries_bug_reports(ops, dtype):
    """Two from mmcv, then two from detectron2. The third's reporter expected 0, as clockwise angles would give."""
    itself = [0, 0, 180.6422271729, 136.3633728027, -math.degrees(0.9559648633)]
    first = [
        itself,
        [135.07, 406.72, 7.9445e-7, 1971.1, -math.degrees(1.7708)],
        [1010.5, 860.00012207, 12.20655537, 48.82622528, 55.00798035],
        [296.6620178222656, 458.73883056640625, 23.515729904174805, 47.677001953125, 0.08795166015625],
    ]
    second = [
        itself,
        [151.008, 436.2173, 302.0159, 313.7347, -math.degrees(3.1184)],
        [1022, 870.49993896, 10.81665134, 43.26660919, 56.30992889],
        [296.66201, 458.73882, 23.51573, 47.67702, 0.087951],
    ]
    first, second = torch.tensor(first + second, dtype=dtype), torch.tensor(second + first, dtype=dtype)
    got, wanted = paired(ops, first, second), polygon_ious(corners_of(first), corners_of(second))
    torch.testing.assert_close(got.double(), wanted, rtol=1e-5, atol=1e-12)
    torch.testing.assert_close(got, torch.tensor([1, 0, 0.36876, 1] * 2, dtype=dtype), rtol=0, atol=1e-4)


def octaves(count, lowest, highest):
    return 2 ** (lowest + (highest - lowest) * torch.rand(count, 1, dtype=torch.float64))


@cache
def awkward_pairs(dtype, count):
    """Boxes of any size, thinness, place and angle, each beside near copies of itself, and Shapely's IoUs."""
    torch.manual_seed(0)
    boxes = rotated_boxes(count, dtype=torch.float64)
    boxes[:, :4] *= octaves(count, -20, 20)
    boxes[::2, 3:4] *= octaves(count // 2, -32, 0)
    boxes[::3, :2] *= octaves(count, 0, 24)[::3]
    boxes[1::3, :2] = 0
    boxes[::5, 4] = (boxes[::5, 4] / 45).round() * 45
    boxes[::7, 4:] *= octaves(count, 0, 110 if dtype is torch.float32 else 1010)[::7]
    boxes = boxes.to(dtype).double()
    sides = corners_of(boxes * torch.tensor([0, 0, 1, 1, 1])).diff(dim=1)[:, :2]

    def near(along=0.0, across=0.0, scale=1.0, turn=0.0):
        centres = boxes[:, :2] + along * sides[:, 0] + across * sides[:, 1]
        return torch.cat([centres, boxes[:, 2:4] * scale, boxes[:, 4:] + turn], dim=1)

    def slight():
        return octaves(count, -50, 0) * torch.randn(count, 1)

    others = [
        near(),
        near(slight(), slight(), 1 + slight() / 8, slight()),
        near(turn=slight()),
        near(turn=90 + slight())[:, [0, 1, 3, 2, 4]],
        near(turn=360 * torch.rand(count, 1)),
        near(torch.rand(count, 1), turn=180),
        near(1),
        near(0.3, 1),
        near(1, -1),
        near(0.25, 0.25, 0.5),
        near(scale=octaves(count, -9, 9), turn=slight()),
    ]
    first, second = boxes.repeat(len(others), 1), torch.cat(others).to(dtype).double()
    # Shapely takes corners, which would be rounded far from the origin.
    origin = first * torch.tensor([1, 1, 0, 0, 0])
    return first.to(dtype), second.to(dtype), polygon_ious(corners_of(first - origin), corners_of(second - origin))


def test_awkward_pairs_agree_with_shapely(ops, dtype):
    first, second, wanted = awkward_pairs(dtype, ops.size(1000, 20))
    for pair in ((first, second), (second, first)):
        got = paired(ops, *pair)
        assert ((got >= 0) & (got <= 1)).all()
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=1e-4)
        assert_same(got, paired(reference, *pair))


def test_a_box_and_itself_give_exactly_one(ops, dtype):
    boxes = rotated_boxes(40, dtype=dtype)
    boxes[:, 4] = torch.arange(40) * 7.5
    boxes[::2, 2] *= 1e-20
    turned = boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, -450])
    assert (paired(ops, boxes.repeat(2, 1), torch.cat([boxes, turned])) == 1).all()


def test_boxes_that_are_empty_or_not_finite_overlap_nothing(ops, dtype):
    faults = [(column, value) for column in range(5) for value in (NAN, INF, -INF)]
    faults += [(2, 0), (3, 0), (2, -1), (slice(2, 4), -1)]
    boxes = torch.ones(len(faults) + 1, 5, dtype=dtype)
    for row, (column, value) in enumerate(faults, 1):
        boxes[row, column] = value
    wanted = torch.zeros(len(boxes), len(boxes), dtype=dtype)
    wanted[0, 0] = 1
    assert_same(ops.box_iou(boxes, boxes, "cxcywhr"), wanted)


@pytest.mark.parametrize("shape", [(130, 70), (3, 1100)])
def test_across_the_kernels_blocks(ops, shape):
    first, second = (rotated_boxes(count) for count in shape)
    assert_same(ops.box_iou(first, second, "cxcywhr"), reference.box_iou(first, second, "cxcywhr"))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_torchvisions_formats(fmt):
    boxes = rotated_boxes(40) * torch.tensor([100, 100, 100, 100, 1])
    converted = torchvision.ops.box_convert(boxes, "cxcywhr", fmt)
    for box_iou in (fastdet.ops.box_iou, torch.jit.script(fastdet.ops.box_iou)):
        got = box_iou(converted[:15], converted[15:], fmt)
        torch.testing.assert_close(got.double(), all_pairs(boxes[:15], boxes[15:]), rtol=0, atol=1e-5)
    assert fastdet.ops.box_iou(torch.empty(0), converted, fmt).shape == (0, 40)
    with pytest.raises(ValueError, match=rf"^boxes2 must have shape \[..., M, {converted.shape[1]}\]"):
        fastdet.ops.box_iou(converted, boxes[:, :4], fmt)


def mmcv_corners(boxes):
    """Its width lies along (cos, sin)."""
    x, y, width, height, radians = boxes.T[..., None]
    offsets = torch.complex(width * torch.tensor([-0.5, 0.5, 0.5, -0.5]), height * torch.tensor([-0.5, -0.5, 0.5, 0.5]))
    return torch.view_as_real(torch.complex(x, y) + offsets * torch.exp(1j * radians))


@pytest.mark.parametrize("library", ["mmcv", "Ultralytics", "OpenCV"])
def test_the_manuals_conversions(library):
    manual = {"torch": torch, "ops": fastdet.ops}
    exec(next(block for block in blocks_of(ROOT / "docs" / "operators.md") if "def from_opencv" in block), manual)
    theirs = rotated_boxes(30) * torch.tensor([100, 100, 100, 100, 0.01])
    if library == "OpenCV":
        rectangles = [cv2.minAreaRect(points.numpy()) for points in corners_of(theirs).float()]
        ours = manual["from_opencv"](rectangles)
        corners = torch.stack([torch.from_numpy(cv2.boxPoints(rectangle)) for rectangle in rectangles])
    else:
        ours = manual["from_mmcv_or_ultralytics"](theirs)
        convert = mmcv_corners if library == "mmcv" else pytest.importorskip("ultralytics.utils.ops").xywhr2xyxyxyxy
        corners = convert(theirs)
    wanted = polygon_ious(corners[:15, None].double(), corners[15:].double())
    assert wanted.count_nonzero() > 20
    torch.testing.assert_close(fastdet.ops.box_iou(ours[:15], ours[15:], "cxcywhr").double(), wanted, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("name", SPECS)
def test_onnx_export_says_why_it_cannot(name, dynamo):
    pytest.importorskip("onnxscript")
    example = Example(name)
    # Once refused, the newer exporter traces again in a way that hides its purpose, and then names the operator itself.
    cause = r"No ONNX function found for .*fastdet\.rotated_" if dynamo else "of rotated boxes does not export to ONNX"
    with pytest.raises(RuntimeError, match=cause):
        torch.onnx.export(Module(example.function).eval(), (*example.tensors,), io.BytesIO(), dynamo=dynamo)
