import json

import numpy as np
import pytest
import torch

import fastdet
from fastdet.data import read_image, resize_image
from fastdet.errors import FastdetError
from fastdet.models import SSD300, YOLOv1
from fastdet.prediction import Predictor
from python_tests.colour_detector import RED, colour_detector, scene

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def run(model, **inputs):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def test_the_file_is_standard_self_contained_and_copes_with_empty_images(tmp_path, capfd):
    wrapped = torch.nn.DataParallel(colour_detector())
    fastdet.export_onnx(wrapped, tmp_path / "model.onnx", min_score=0.5, max_detections=2)
    assert capfd.readouterr() == ("", "")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()
    model = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {opset.domain for opset in model.opset_import} == {""}
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert (metadata["classes"], metadata["min_score"], metadata["pixel_range"]) == (["red", "green"], 0.5, None)
    assert metadata["framing"] == {"size": [64, 64], "keep_aspect": False, "tile": None, "overlap": 0.25}

    cells = [[], [(0, 3, (255, 0, 255))], [(1, 1, RED), (2, 2, (0, 204, 0)), (3, 3, (153, 0, 0))]]
    images = np.stack([scene(*own, width=64, height=64) for own in cells])
    got = run(tmp_path / "model.onnx", images=images)
    assert list(got) == ["boxes", "scores", "labels", "counts"]
    assert (got["counts"].tolist(), got["labels"].tolist()) == ([0, 1, 2], [[-1, -1], [0, -1], [0, 1]])
    np.testing.assert_allclose(got["scores"], [[0, 0], [1, 0], [1, 0.8]], atol=1e-4)
    np.testing.assert_allclose(got["boxes"][1], [[0, 0.625, 0.375, 1], [0, 0, 0, 0]], atol=1e-4)
    assert run(tmp_path / "model.onnx", images=images[:1])["counts"].tolist() == [0]


@pytest.mark.parametrize(
    "build",
    [
        lambda: SSD300(3),
        lambda: SSD300(3, "resnet10t"),
        lambda: SSD300(3, "resnet10t", input_size=200, shared_head=True),
        lambda: YOLOv1(3, "tiny", head="fc", hidden=64),
    ],
    ids=["ssd300-vgg16", "ssd300-timm", "ssd300-shared", "yolov1"],
)
def test_onnx_runtime_gives_float32_predictions_on_real_images(real_data, tmp_path, build):
    files = [real_data / "bccd/JPEGImages/BloodImage_00000.jpg", min((real_data / "voc2012_100").rglob("*.jpg"))]
    torch.manual_seed(0)
    model = build()
    images = np.stack([resize_image(read_image(file), model.input_size) for file in files])
    with torch.no_grad():
        # Untrained, a network's scores are all alike or all saturated. Scaled so, they are spread.
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        outputs = model.train()(torch.from_numpy(images).permute(0, 3, 1, 2))
        if isinstance(model, SSD300):
            for head in model.heads:
                head.weight /= outputs.logits.abs().max() / 5
        else:
            model.head[-1].weight /= outputs.abs().max()

    fastdet.export_onnx(model, tmp_path / "model.onnx", max_detections=60)
    got = run(tmp_path / "model.onnx", images=images)
    for index, found in enumerate(Predictor(model, precision="float32", device="cpu", min_score=0.01)(files)):
        ours = np.column_stack([found.boxes / torch.tensor(found.size * 2), found.scores, found.labels])
        theirs = np.column_stack([got[name][index] for name in ("boxes", "scores", "labels")])
        assert got["counts"][index] == min(len(ours), 60) > 20
        # Near ties may swap places, so each of the best looks for its twin in any row.
        for some, others in [(ours[:20], theirs), (theirs[:20], ours)]:
            assert np.abs(some[:, None] - others).max(axis=2).min(axis=1).max() < 1e-3


def test_another_suffix_is_refused_so_that_the_weights_cannot_be_replaced(tmp_path):
    with pytest.raises(FastdetError, match=r"must end in \.onnx"):
        fastdet.export_onnx(colour_detector(), tmp_path / "model.safetensors")
