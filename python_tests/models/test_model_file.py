import json
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fastdet.errors import FastdetError
from fastdet.models import SSD300, MultiBoxLoss, YOLOv1, load_model, model_file, save_model
from fastdet.models.allocation import weight_limit
from fastdet.models.model_file import read_notes
from fastdet.models.tensor_files import read_tensors
from fastdet.pixel_format import PixelFormat
from python_tests.models.small import BODY, BUILDERS, TIMM_BACKBONE, random_images


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(BUILDERS["yolo-fc"](["cat"]), path, {"ap": 0.5})
    return path


def change_description(path, **changes):
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["fastdet"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"fastdet": json.dumps(description | changes)})


def test_the_file_alone_rebuilds_the_model(tmp_path, model):
    if isinstance(model, SSD300):
        model.fit_priors(torch.tensor([[0, 0, 0.05, 0.05]]))
    images = random_images(model)
    expected = model.candidates(model(images))
    save_model(model.to(memory_format=torch.channels_last), tmp_path / "any name.bin")
    loaded = load_model(tmp_path / "any name.bin")
    assert (type(loaded), loaded.classes, loaded.training) == (type(model), ["cat", "Dog", "née"], False)
    assert_close(loaded.candidates(loaded(images)), expected, rtol=0, atol=0)


def test_priors_and_variances_are_kept_however_they_were_given(tmp_path):
    model = SSD300(1, TIMM_BACKBONE, priors={"sizes": np.linspace(20, 300, 7), "ratios": [{2, 3}] * 6}).eval()
    assert "variances" not in model.config()  # so that earlier versions still open the usual file
    model.criterion = MultiBoxLoss(variances=(0.2, 0.4))
    save_model(model, tmp_path / "model.safetensors")
    images = random_images(model, 1)
    for other in (load_model(tmp_path), model.with_classes(model.classes).eval()):
        assert other.prior_layout == model.prior_layout
        assert_close(other.candidates(other(images)), model.candidates(model(images)))


def test_numpy_values_tied_weights_and_a_body_changed_later_are_saved(tmp_path):
    body = list(BODY)
    model = YOLOv1(1, body, input_size=32, grid_size=np.int64(2), hidden=4)
    body.append([3, 8, 1, 1])
    model.backbone.layers[5].weight = model.backbone.layers[1].weight
    save_model(model, tmp_path / "model.safetensors", {"ap": torch.tensor(0.5)})
    assert_close(load_model(tmp_path).state_dict(), model.state_dict())
    assert read_notes(tmp_path) == {"ap": 0.5}


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_a_wrapped_model_is_saved_as_itself(tmp_path, wrap):
    model = BUILDERS["yolo-fc"](["cat"])
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_model(wrap(model), tmp_path / "model.safetensors")
    assert_close(load_file(tmp_path / "model.safetensors"), expected)


def test_a_module_that_is_more_than_a_wrapper_is_not_saved_in_part(tmp_path):
    with pytest.raises(FastdetError, match="got a Sequential"):
        save_model(torch.nn.Sequential(BUILDERS["yolo-fc"](["cat"]), torch.nn.ReLU()), tmp_path / "model.safetensors")


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("name", ["module.a.b", "_orig_mod.module.a.b", "module._orig_mod.a.b", "a._orig_mod.b"])
def test_wrappers_prefixes_are_dropped(tmp_path, save, name):
    save({name: torch.ones(1)}, tmp_path / "weights")
    assert list(read_tensors(tmp_path / "weights").tensors) == ["a.b"]


def test_a_run_folder_stands_for_its_model(saved):
    assert load_model(saved.parent).classes == ["cat"]
    assert read_notes(saved.parent) == {"ap": 0.5}
    saved.unlink()
    with pytest.raises(FastdetError, match=r"holds no model\.safetensors"):
        load_model(saved.parent)
    with pytest.raises(FastdetError, match="No such file"):
        load_model(saved)


def test_the_file_gets_the_usual_permissions(saved):
    usual = saved.with_name("usual")
    usual.touch()
    assert saved.stat().st_mode == usual.stat().st_mode


@pytest.mark.parametrize("kind", ["safetensors", "zip", "pickle"])
@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(saved, kind, kept):
    if kind != "safetensors":
        torch.save({"weight": torch.ones(100)}, saved, _use_new_zipfile_serialization=kind == "zip")
    saved.write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(FastdetError, match=r"model\.safetensors is truncated"):
        load_model(saved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "version 3.*Upgrade"),
        ({"architecture": "detr"}, "detr"),
        ({"classes": ["cat", "dog"]}, "size mismatch"),
    ],
)
def test_a_description_that_cannot_be_followed_says_why(saved, changes, message):
    change_description(saved, **changes)
    with pytest.raises(FastdetError, match=message):
        load_model(saved)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_objects_are_never_built(tmp_path):
    torch.save({"weight": Touch(tmp_path / "touched")}, tmp_path / "objects.pth")
    with pytest.raises(FastdetError, match="Python objects"):
        load_model(tmp_path / "objects.pth")
    assert not (tmp_path / "touched").exists()


def test_thresholds_and_the_pixel_range_are_kept(tmp_path, model):
    model.min_score, model.max_detections, model.pixel_format = 0.23, 640, PixelFormat((7800, 8200))
    save_model(model, tmp_path / "model.safetensors")
    for other in (load_model(tmp_path), model.with_classes(["cat"])):
        assert (other.min_score, other.max_detections, other.pixel_format.range) == (0.23, 640, (7800, 8200))


@pytest.mark.parametrize(
    ("name", "value"), [("head.1.weight", "nan"), ("head.4.bias", "inf"), ("backbone.layers.1.running_var", "-1")]
)
def test_weights_that_would_spoil_every_score_are_refused(saved, name, value):
    model = load_model(saved)
    model.state_dict()[name].view(-1)[0] = float(value)
    save_model(model, saved)
    with pytest.raises(FastdetError, match=rf"model\.safetensors has .* in {name}"):
        load_model(saved)


@pytest.mark.parametrize(
    ("kind", "part", "change"),
    [
        ("yolo-fc", "config", {"hidden": 5_000_000}),
        ("yolo-fc", "config", {"backbone": [[3, 8000, 8, 1], [3, 8000, 8, 1]]}),
        ("yolo-conv", "config", {"backbone": "vit_huge_patch14_224"}),
        ("yolo-conv", "config", {"input_size": 4096}),
        ("ssd", "config", {"priors": {"ratios": [[2] * 4000] * 6}}),
        ("ssd", "config", {"variances": [0.1, float("nan")]}),
        ("ssd", "preprocessing", {"std": [0, 0, 0]}),
        ("yolo-fc", "preprocessing", {"pixel_range": [9, 9]}),
        ("yolo-fc", "postprocessing", {"max_detections": 10**9}),
        ("yolo-fc", "postprocessing", {"min_score": float("nan")}),
    ],
)
def test_an_edited_header_is_refused_before_much_is_allocated(tmp_path, kind, part, change):
    save_model(BUILDERS[kind](["cat"]), path := tmp_path / "model.safetensors")
    change_description(path, **{part: read_tensors(path).description[part] | change})
    accepted, original = [], torch.nn.Module.register_parameter

    def register(module, name, parameter):
        original(module, name, parameter)
        accepted.append(0 if parameter is None or parameter.is_meta else parameter.nbytes)

    with mock.patch.object(torch.nn.Module, "register_parameter", register), pytest.raises(FastdetError, match="model"):
        load_model(path)
    assert sum(accepted) < 150e6


def test_a_model_opens_whose_backbone_drops_a_large_classifier(tmp_path, monkeypatch):
    model = BUILDERS["yolo-conv"](["cat"])
    save_model(model, tmp_path / "model.safetensors")
    monkeypatch.setattr(model_file, "weight_limit", lambda _: weight_limit(0))
    assert_close(load_model(tmp_path).state_dict(), model.state_dict())


def test_a_checkpoint_may_hold_a_scripts_arguments_and_scores(tmp_path):
    extras = {"args": Namespace(out=tmp_path), "config": SimpleNamespace(rate=0.1), "best": np.float64(0.7)}
    torch.save({"model": {"weight": torch.ones(2)}, **extras}, tmp_path / "checkpoint.pth")
    before = set(torch.serialization.get_safe_globals())
    assert_close(read_tensors(tmp_path / "checkpoint.pth").tensors, {"weight": torch.ones(2)})
    assert set(torch.serialization.get_safe_globals()) == before
