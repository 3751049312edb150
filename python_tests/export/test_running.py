"""Exported files, given back to fastdet."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

import fastdet
from fastdet.cli import main
from fastdet.errors import FastdetError
from fastdet.models import save_model
from fastdet.pixel_format import PixelFormat
from fastdet.prediction import onnx_format
from python_tests.colour_detector import GREEN, RED, colour_detector, save_coco_split, scene

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

IMAGE = scene((0, 0, (255, 0, 255)), (1, 0, (230, 0, 255)), (2, 2, (204, 153, 0)), (3, 3, (0, 77, 0)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run with nothing at its default, and its export."""
    folder, model = tmp_path_factory.mktemp("run"), colour_detector()
    model.min_score, model.max_detections, model.pixel_format = 0.25, 50, PixelFormat((0, 1020))
    model.framing, model.iou_threshold = replace(model.framing, tile=(160, 80)), 0.7
    save_model(model, folder / "model.safetensors", {"seed": 3, "trained_on": ["private"]})
    fastdet.export_onnx(folder, folder / "model.onnx")
    return folder


def changed(folder, path, change):
    model = onnx.load(folder / "model.onnx")
    change(model)
    onnx.save(model, path)
    return path


def set_fact(key, value):
    return lambda model: setattr(next(own for own in model.metadata_props if own.key == key), "value", value)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_score": 0.001, "max_detections": 300},
        {"iou_threshold": 0.1},
        {"max_detections": 2},
        {"classes": "green"},
        {"class_agnostic": True},
        {"tile": 0},
    ],
)
def test_a_file_predicts_as_its_model_with_any_options(folder, options):
    images = [IMAGE, IMAGE.astype(np.uint16) * 4, np.tile(IMAGE, (2, 2, 1)), scene((0, 0, (1, 0, 0)))[:, :, ::-1]]
    expected = fastdet.load(folder, device="cpu", precision="float32", **options)(images)
    assert len(expected[1].names) > 0
    for found, own in zip(fastdet.load(folder / "model.onnx", **options)(images), expected, strict=True):
        assert (sorted(found.names), found.capped) == (sorted(own.names), own.capped)
        assert found.best_score == pytest.approx(own.best_score, abs=1e-4)
        torch.testing.assert_close(found.scores, own.scores, atol=1e-4, rtol=0)
        torch.testing.assert_close(found.boxes.sort(0).values, own.boxes.sort(0).values, atol=0.01, rtol=0)


def test_the_exports_options_are_in_the_graph_and_are_the_defaults(folder, tmp_path):
    file = str(tmp_path / "model.onnx")
    options = ["--classes", "green", "--class-agnostic", "--min-score", "0.4"]
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(folder), "--out", file, *options])
    image = scene((0, 0, RED), (2, 2, (204, 153, 0)), (3, 3, (0, 77, 0)), width=64, height=64)
    _, scores, labels, counts = onnxruntime.InferenceSession(file).run(None, {"images": image[None]})
    assert (counts[0], labels[0, 0], scores[0, 0]) == (1, 1, pytest.approx(0.6, abs=1e-3))
    assert fastdet.load(file, tile=0)(image).names == ["green"]
    assert fastdet.load(file, tile=0, classes="red,green")(image).names == ["red", "red"]


def test_the_models_nms_threshold_is_the_default(folder):
    assert fastdet.load(folder).iou_threshold == fastdet.load(folder / "model.onnx").iou_threshold == 0.7


def test_eval_scores_a_file_and_knows_how_the_run_divided_its_images(folder, tmp_path, capsys):
    data = save_coco_split(tmp_path / "val", 4)
    with pytest.raises(SystemExit, match="0"):
        main(["eval", str(folder / "model.onnx"), str(data), "--json"])
    assert json.loads(capsys.readouterr().out)["ap"] == pytest.approx(0.5)  # all the red, and no green
    assert onnx_format.notes_of(folder / "model.onnx") == {"seed": 3}


def test_a_file_of_fastdet_0_1_opens_with_that_versions_rules(folder, tmp_path):
    def make_old(model):
        onnx.helper.set_model_props(model, {"classes": '["red", "green"]'})
        for name, value in {"limit": 7, "iou_threshold": 0.25, "score_threshold": 0.125}.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([value]), name))

    predictor = fastdet.load(changed(folder, tmp_path / "old.onnx", make_old))
    assert (predictor.min_score, predictor.iou_threshold, predictor.max_detections) == (0.5, 0.25, 7)
    assert predictor(scene((1, 1, GREEN)).astype(np.uint16) * 200).scores.tolist() == pytest.approx([0.78], abs=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model, "producer_name", "pytorch"), "made by 'pytorch'. Only"),
        (lambda model: model.ClearField("metadata_props"), "export the model again"),
        (lambda model: model.graph.ClearField("node"), "graph was changed"),
        (lambda model: model.graph.ClearField("initializer"), "ONNX Runtime cannot load"),
        (lambda model: model.graph.initializer[0].external_data.add(key="location", value="a"), "other files"),
        (set_fact("format_version", "99"), "newer fastdet"),
        (set_fact("framing", '{"size": [32, 32]}'), "another size"),
        (set_fact("classes", "red"), "export the model again"),
        (set_fact("classes", '["red"]'), "names 1 classes, but scores 2"),
    ],
)
def test_other_files_are_refused(folder, tmp_path, change, message):
    with pytest.raises(FastdetError, match=message):
        fastdet.load(changed(folder, tmp_path / "other.onnx", change))(IMAGE)


def test_broken_files_and_impossible_options_are_refused(folder, tmp_path):
    file = folder / "model.onnx"
    (tmp_path / "cut.onnx").write_bytes(file.read_bytes()[:5000])
    for path, options, message in [
        (tmp_path / "cut.onnx", {}, "cut short"),
        (tmp_path / "absent.onnx", {}, "No such file"),
        (file, {"device": "cuda"}, "run on the CPU"),
        (file, {"precision": "bfloat16"}, "is in float32"),
    ]:
        with pytest.raises(FastdetError, match=message):
            fastdet.load(path, **options)
    with pytest.raises(FastdetError, match="exported already"):
        fastdet.export_onnx(file, tmp_path / "again.onnx")


def test_a_missing_package_is_named(folder, monkeypatch):
    monkeypatch.setattr(onnx_format, "find_spec", lambda name: name != "onnxruntime")
    with pytest.raises(FastdetError, match="`pip install onnxruntime`"):
        fastdet.load(folder / "model.onnx")


def test_onnx_runtime_is_told_not_to_report(folder, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    fastdet.load(folder / "model.onnx")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
