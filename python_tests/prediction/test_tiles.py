"""Large images, from a file or an array to their merged detections."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import fastdet
from fastdet import ops
from fastdet.cli import main
from fastdet.errors import FastdetError
from fastdet.framing import Framing
from fastdet.models import YOLOv1, save_model
from fastdet.prediction import Predictor, pipeline
from python_tests.colour_detector import RED, colour_detector, save, scene

SIDE = 128
SMALL = [[x, y, x + 20, y + 20] for x in range(3, 880, 37) for y in range(5, 180, 41)]  # many lie on seams


class SquareFinder(YOLOv1):
    """Reports each red patch that it sees, whole or cut, with its brightness as the score."""

    def __init__(self):
        super().__init__(1, [[4, 3, 32, 0]], classes=["square"], head="conv", grid_size=4, input_size=SIDE)
        self.framing, self.min_score = Framing((SIDE, SIDE), tile=(SIDE, SIDE)), 0.1

    def forward(self, images):
        boxes, scores = np.zeros((len(images), 64, 4), np.float32), np.zeros((len(images), 64, 1), np.float32)
        for row, (red, green, _) in enumerate(images.numpy().astype(int)):
            _, _, patches, _ = cv2.connectedComponentsWithStats((red - green > 100).astype(np.uint8))
            for slot, (x, y, width, height, _) in enumerate(patches[1:65]):
                boxes[row, slot] = np.array([x, y, x + width, y + height]) / SIDE
                scores[row, slot] = red[y : y + height, x : x + width].max() / 255
        return torch.from_numpy(boxes), torch.from_numpy(scores)

    def candidates(self, outputs):
        return outputs

    def detect(self, outputs, **options):
        return ops.multiclass_nms(*outputs, **options)


def painted(boxes, width=900, height=200):
    """Later boxes are brighter, up to the 130th."""
    image = np.zeros((height, width, 3), np.uint8)
    for number, (x1, y1, x2, y2) in enumerate(boxes):
        image[y1:y2, x1:x2, 0] = 125 + number % 131
    return image


def corners(found):
    return found.boxes.round().int().tolist()


@pytest.mark.parametrize("options", [{}, {"batch_size": 5}, {"tile_overlap": 0.6}, {"tile": "128x100"}])
def test_objects_on_seams_are_found_once_and_by_falling_score(options):
    found = Predictor(SquareFinder(), **options)(painted(SMALL))
    np.testing.assert_allclose(found.boxes, SMALL[::-1], atol=1)
    assert (found.size, found.capped) == ((900, 200), False)


@pytest.mark.parametrize("side", [40, 100, 150, 330, 700])
def test_an_object_larger_than_the_overlap_or_a_tile_is_found_once(side):
    box = [85, 90, 85 + side, 90 + side]
    image = painted([], 900, 900)
    image[box[1] : box[3], box[0] : box[2], 0] = 255
    np.testing.assert_allclose(Predictor(SquareFinder())(image).boxes, [box], atol=0.04 * side)


@pytest.mark.parametrize("held_bytes", [1, 1 << 30])
def test_images_and_errors_keep_their_order(tmp_path, monkeypatch, held_bytes):
    monkeypatch.setattr(pipeline, "_MAX_HELD_BYTES", held_bytes)
    widths = [900, 60, 300, 300, 500, 128]
    boxes = [[width - 30, 10, width - 10, 30] for width in widths]
    files = [save(painted([box], box[2] + 10, 100), tmp_path / f"{number}.png") for number, box in enumerate(boxes)]
    for broken in (files[2], files[5]):
        broken.write_bytes(b"")
    errors, predictor = [], Predictor(SquareFinder(), batch_size=3)
    found = list(predictor.stream(tmp_path, errors.append))
    assert [(own.path, corners(own)) for own in found] == [(files[number], [boxes[number]]) for number in (0, 1, 3, 4)]
    assert [str(error).split(": ")[0] for error in errors] == [str(files[2]), str(files[5])]
    with pytest.raises(FastdetError, match=r"2\.png"):
        predictor(tmp_path)


@pytest.mark.parametrize(("limit", "capped"), [(1, True), (7, True), (119, True), (121, False)])
def test_the_users_cap_keeps_the_best_of_the_image(limit, capped):
    found = Predictor(SquareFinder(), max_detections=limit)(painted(SMALL))
    assert (corners(found), len(found), found.capped) == (SMALL[::-1][:limit], min(limit, 120), capped)


def test_the_models_cap_is_for_each_tile():
    model = SquareFinder()
    model.max_detections = 65
    found = Predictor(model)(painted(SMALL))
    assert (len(found), found.capped) == (120, False)
    model.max_detections = 5
    found = Predictor(model)(painted(SMALL))
    assert (5 < len(found) < 120, found.capped) == (True, True)
    with pytest.raises(FastdetError, match="max_detections must be from 1"):
        Predictor(model, max_detections=0)


def test_the_commands_take_other_tiles(tmp_path, capsys):
    """The model knows no tiles, and each of the nine objects is a cell of one."""
    save_model(colour_detector(), tmp_path / "model.safetensors")
    image = save(np.tile(scene((1, 1, RED), width=64, height=64), (3, 3, 1)), tmp_path / "val/a.png")
    rows = (f"0 {(x + 0.375) / 3} {(y + 0.375) / 3} {1 / 12} {1 / 12}\n" for x in range(3) for y in range(3))
    (tmp_path / "val/a.txt").write_text("".join(rows))
    (tmp_path / "val/classes.txt").write_text("red\n")
    tiles = ["--tile", "64", "--tile-overlap", "0"]

    def run(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, arguments)])
        return capsys.readouterr()

    assert fastdet.evaluate(tmp_path, image.parent).ap == 0
    assert json.loads(run("eval", tmp_path, image.parent, "--json", *tiles).out)["ap"] == pytest.approx(1)
    assert run("predict", tmp_path, image, "--out", tmp_path / "all", *tiles).out.startswith("9 detections")
    out, err = run("predict", tmp_path, image, "--out", tmp_path / "some", "--max-detections", 4, *tiles)
    assert (out.startswith("4 detections"), "cap of 4 detections, so" in err) == (True, True)


def test_pillow_does_not_warn_of_an_image_within_our_limit(tmp_path):
    """In a fresh process, as pytest has its own filters."""
    Image.new("1", (10_000, 10_000)).save(tmp_path / "a.tif", compression="packbits")
    script = "import sys, fastdet.prediction.sources as sources; assert sources.is_one_image(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "a.tif"], check=True, capture_output=True)
    assert done.stderr == b""
