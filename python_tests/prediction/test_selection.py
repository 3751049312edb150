import json

import numpy as np
import pytest

from fastdet.cli import main
from fastdet.errors import FastdetError
from fastdet.models import save_model
from fastdet.prediction import Predictor
from fastdet.prediction.selection import labels_of
from python_tests.colour_detector import RED, colour_detector, save, scene

# The second cell is one object that scores 0.8 as red and 0.6 as green.
IMAGE = scene((0, 0, RED), (2, 2, (204, 153, 0)))


def detect(image=IMAGE, **options):
    return Predictor(colour_detector(), precision="float32", **options)(image)


def test_class_agnostic_nms_keeps_an_objects_best_label():
    assert detect().names == ["red", "red", "green"]
    assert detect(class_agnostic=True).names == ["red", "red"]


def test_other_classes_neither_suppress_nor_fill_the_cap():
    found = detect(classes=["Green"], class_agnostic=True, max_detections=1)
    assert (found.names, found.labels.tolist()) == (["green"], [1])
    np.testing.assert_allclose(found.boxes, [[80, 40, 120, 60]], atol=0.01)


def test_the_best_score_is_among_the_chosen_classes():
    found = detect(classes="green", min_score=0.7)
    assert (found.names, found.best_score) == ([], pytest.approx(0.6, abs=0.01))
    assert detect(scene((0, 0, RED)), classes="green", min_score=0).labels.tolist().count(0) == 0


@pytest.mark.parametrize(
    ("names", "labels"),
    [("dog", [1]), (["DOG", "cat", "dog"], [0, 1]), ("dog, cat", [0, 1]), ("nut, hex", [2]), (["7", "cat"], [0, 3])],
)
def test_classes_are_found_by_name(names, labels):
    assert labels_of(names, ["cat", "dog", "nut, hex", "7"]) == labels


@pytest.mark.parametrize(("names", "message"), [("red,blue", "'blue'.*It has: red, green"), ([0], "'0'"), ([], "one")])
def test_unknown_classes_are_refused(names, message):
    with pytest.raises(FastdetError, match=message):
        detect(classes=names)


@pytest.mark.parametrize(
    ("options", "names"), [(["--classes", "green"], ["green"]), (["--class-agnostic"], ["red", "red"])]
)
def test_the_command_takes_both_options(tmp_path, options, names):
    save_model(colour_detector(), tmp_path / "model.safetensors")
    paths = map(str, (tmp_path / "model.safetensors", save(IMAGE, tmp_path / "a.png"), "--out", tmp_path / "found"))
    with pytest.raises(SystemExit, match="0"):
        main(["predict", *paths, "--no-pictures", *options])
    assert [row["label"] for row in json.loads((tmp_path / "found/detections.json").read_text())] == names
