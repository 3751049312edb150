import math
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from torch import nn

import fastdet
from fastdet.errors import FastdetError
from fastdet.training import Settings
from fastdet.training.recipes import apply_recipe, rate_factor

PLAIN = nn.Conv2d(1, 1, 1)


def resolved(images=10_000, gpus=0, pretrained=PLAIN, **settings):
    settings = Settings(**({"model": "ssd300", "backbone": "vgg16"} | settings))
    return apply_recipe(settings, images=images, gpus=gpus, processes=max(gpus, 1), pretrained=pretrained)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"epochs": 1.5}, "epochs must be of type int"),
        ({"minutes": math.nan}, "minutes"),
        ({"minutes": math.inf}, "minutes"),
        ({"seed": None}, "seed"),
        ({"model": "yolov8"}, "ssd300, yolov1"),
        ({"epochs": 1, "minutes": 1}, "not both"),
        ({"resume": True, "overwrite": True}, "not both"),
        ({"lr": 0.1}, "Unknown training settings: lr"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_read(tmp_path, settings, message):
    with pytest.raises(FastdetError, match=message):
        fastdet.train(tmp_path / "no data", tmp_path / "run", **settings)
    assert list(tmp_path.iterdir()) == []


def test_paths_are_accepted():
    assert Settings(weights=Path("run")).weights == "run"


def test_settings_load_without_torch():
    script = "import sys, fastdet.training; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("model", ["ssd300", "yolov1"])
def test_a_recipe_leaves_nothing_open(recipe, model):
    settings = resolved(recipe=recipe, model=model)
    assert None not in [getattr(settings, own.name) for own in fields(Settings) if own.metadata["group"] == "Recipe"]


def test_the_users_choices_beat_the_recipe():
    settings = resolved(recipe="paper", minutes=3, clip_value=0, batch_size=2)
    assert (settings.epochs, settings.clip_value, settings.batch_size) == (None, 0, 2)


def test_ssds_paper_recipe():
    paper = resolved(recipe="paper")
    assert (paper.optimizer, paper.learning_rate, paper.momentum, paper.weight_decay) == ("sgd", 1e-3, 0.9, 5e-4)
    assert (paper.batch_size, paper.clip_value) == (32, 2)
    assert [rate_factor(paper, at) for at in (0, 0.66, 0.67, 0.83, 0.84)] == pytest.approx([1, 1, 0.1, 0.1, 0.01])


def test_the_cosine_warms_up_then_cools():
    settings = resolved(warmup=0.2)
    assert [rate_factor(settings, at) for at in (0, 0.1, 0.2, 0.6, 1)] == pytest.approx([0.01, 0.505, 1, 0.505, 0.01])


@pytest.mark.parametrize(("size", "has_norm", "rate"), [(0.2, True, 3e-3), (0.02, True, 3e-4), (0.2, False, 2e-4)])
def test_a_backbones_rate_follows_its_weights_under_batch_norm(size, has_norm, rate):
    backbone = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2) if has_norm else nn.GroupNorm(1, 2))
    nn.init.constant_(backbone[0].weight, -size)
    settings = resolved(backbone="any", pretrained=backbone)
    assert settings.learning_rate * settings.backbone_rate == pytest.approx(rate)


def test_the_default_recipe_follows_the_run():
    short, long = resolved(images=200), resolved(images=100_000, gpus=2)
    assert (short.augmentation, short.freeze) == ("gentle", 4)
    assert (long.augmentation, long.freeze, long.batch_size) == ("ssd", 0, 64)
    assert resolved(images=200, pretrained=None).freeze == 0
    assert resolved(images=3).batch_size == 3


def test_a_class_may_share_its_name_with_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pothole").mkdir()
    (tmp_path / "names").write_text("classes: [pothole]")
    assert Settings(classes="pothole").classes == ["pothole"]
    assert Settings(classes="names").classes == "names"


def test_false_turns_tiles_off():
    assert Settings(tile=False).tile == 0
