import json
from types import SimpleNamespace

import numpy as np
import pytest

import fastdet
from fastdet.cli import main
from fastdet.errors import FastdetError
from fastdet.export import int8, onnx_file
from fastdet.export.bias_correction import BiasCorrection
from fastdet.framing import Framing
from fastdet.models import save_model
from fastdet.prediction.onnx_engine import session_for
from python_tests.colour_detector import RED, colour_detector, save_coco_split, scene

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


def data_set(folder, training_images):
    save_coco_split(folder / "train", training_images)
    save_coco_split(folder / "val", 4)
    return folder


def int8_weights(model):
    """Of each quantised convolution."""
    stored = {own.name: onnx.numpy_helper.to_array(own) for own in model.graph.initializer}
    sources = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    names = [node.input[1] for node in model.graph.node if node.op_type == "Conv"]
    return [stored[sources[name]] for name in names if name in sources]


def test_an_int8_file_is_standard_keeps_the_ap_and_cannot_overflow_without_vnni(tmp_path, capfd):
    save_model(colour_detector(), tmp_path / "model.safetensors")
    file, data = tmp_path / "int8.onnx", data_set(tmp_path / "data", 20)
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path), "--out", str(file), "--int8", "--data", str(data)])
    out, err = capfd.readouterr()
    assert err == ""
    assert out.splitlines()[:3] == [
        "Calibrated on 20 training images or tiles. On the validation images:",
        "  float32  AP 0.500  AP50 0.500",
        "  int8     AP 0.500  AP50 0.500",
    ]

    model = onnx.load(file)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {opset.domain for opset in model.opset_import} == {""}
    assert json.loads({own.key: own.value for own in model.metadata_props}["precision"]) == "int8"
    weights = int8_weights(model)
    assert [own.dtype for own in weights] == [np.int8] * 4
    assert 2 * 255 * max(np.abs(own.astype(int)).max() for own in weights) < 2**15

    found = fastdet.load(file)([scene((1, 2, RED)), scene()])
    assert [own.names for own in found] == [["red"], []]
    np.testing.assert_allclose(found[0].boxes, [[40, 40, 80, 60]], atol=1)


def test_a_model_of_some_classes_is_calibrated_and_scored_without_the_others(tmp_path):
    model, data = colour_detector().with_classes(["red"]).eval(), data_set(tmp_path / "data", 16)
    save_model(model, tmp_path / "model.safetensors", {"background_classes": ["Green"]})
    report = fastdet.export_onnx(tmp_path, tmp_path / "a.onnx", int8=True, data=data)
    assert [report.before.ap, fastdet.evaluate(tmp_path / "a.onnx", data).ap] == pytest.approx([1, 1])


@pytest.mark.parametrize(("aps", "kept"), [([0.6, 0.5, 0.598], 0.598), ([0.6, 0.55, 0.4], 0.55)])
def test_layers_stay_in_float32_only_if_that_saves_ap(tmp_path, monkeypatch, aps, kept):
    scores = iter(SimpleNamespace(ap=ap, ap50=ap) for ap in aps)
    monkeypatch.setattr(int8, "score_detections", lambda *_: next(scores))
    monkeypatch.setattr(int8, "_FLOAT_LAYERS", (0, 1))
    report = fastdet.export_onnx(colour_detector(), tmp_path / "a.onnx", int8=True, data=data_set(tmp_path, 16))
    assert (report.after.ap, report.float_layers) == (kept, aps.index(kept) - 1)
    assert ("loses more than 0.01 AP" in str(report)) == (kept < 0.59)
    assert len(int8_weights(onnx.load(tmp_path / "a.onnx"))) == 4 - report.float_layers


def test_bad_requests_are_refused_before_the_export(tmp_path, monkeypatch):
    monkeypatch.delattr(onnx_file, "_trace")
    data = data_set(tmp_path / "data", 15)
    for options, message in [
        ({"int8": True, "data": data}, "at least 16 training images with objects, and .* has 15"),
        ({"int8": True}, "int8 needs data"),
        ({"data": data}, "only for int8"),
    ]:
        with pytest.raises(FastdetError, match=message):
            fastdet.export_onnx(colour_detector(), tmp_path / "a.onnx", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_tiled_model_is_calibrated_on_the_tiles_with_objects():
    record = SimpleNamespace(width=300, height=100, boxes=np.array([[230.0, 10, 250, 30]]))
    framing = Framing((50, 50), tile=(100, 100), overlap=0)
    assert int8._windows_with_objects(record, framing) == [(200, 0, 300, 100), (0, 0, 300, pytest.approx(300, abs=9))]


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_bias_correction_removes_the_mean_error_of_rounded_weights(tmp_path, groups):
    """Each output's largest weight sets a step of 1/64, so its others, of 0.4 steps, are rounded to 0."""
    weight = np.full((6, 6 // groups, 3, 3), 0.4 / 64, np.float32)
    weight[:, 0, 0, 0] = 1
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 18]>
        layer (float[1, 6, 20, 20] images) => (float[1, 6, 18, 18] sums) {{
            [layer] sums = Conv <group = {groups}> (images, weight, bias)
        }}""")
    for name, values in {"weight": weight, "bias": np.ones(6, np.float32)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, tmp_path / "float32.onnx")
    pictures = list((np.random.default_rng(0).random((4, 6, 20, 20)) + np.arange(6)[:, None, None]).astype(np.float32))

    def channel_means(model):
        return session_for(model, ["sums"]).run(None, {"images": pictures[0][None]})[0].mean((0, 2, 3))

    quantized = int8._quantize_nodes(tmp_path / "float32.onnx", ["layer"], pictures)
    assert np.abs(channel_means(quantized) - channel_means(model)).max() > 0.25
    BiasCorrection(model, pictures).apply(quantized)
    np.testing.assert_allclose(channel_means(quantized), channel_means(model), atol=0.02)


def test_each_use_of_a_shared_head_gets_a_bias_correction_of_its_own(tmp_path):
    """The weights round as above, but the levels' inputs differ in mean and in scale."""
    weight = np.full((6, 6, 3, 3), 0.4 / 64, np.float32)
    weight[:, 0, 0, 0] = 1
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        levels (float[1, 6, 20, 20] images) => (float[1, 6, 18, 18] fine, float[1, 6, 18, 18] coarse)
        <float half = {0.5}> {
            [first] fine = Conv (images, weight, bias)
            halved = Mul (images, half)
            [second] coarse = Conv (halved, weight, bias)
        }""")
    for name, values in {"weight": weight, "bias": np.ones(6, np.float32)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, tmp_path / "float32.onnx")
    pictures = list((np.random.default_rng(0).random((4, 6, 20, 20)) + np.arange(6)[:, None, None]).astype(np.float32))

    def level_means(model):
        levels = session_for(model, ["fine", "coarse"]).run(None, {"images": pictures[0][None]})
        return np.mean(levels, axis=(1, 3, 4))

    quantized = int8._quantize_nodes(tmp_path / "float32.onnx", ["first", "second"], pictures)
    assert np.abs(level_means(quantized) - level_means(model)).min() > 0.25
    BiasCorrection(model, pictures).apply(quantized)
    np.testing.assert_allclose(level_means(quantized), level_means(model), atol=0.02)
