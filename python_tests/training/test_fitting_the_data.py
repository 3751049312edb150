"""What a run takes from its data: the threshold, the cap on detections, the pixel range, and whether it can learn."""

import numpy as np
import pytest
import torch
from PIL import Image

import fastdet
from fastdet.data import read_dataset
from fastdet.errors import FastdetError
from fastdet.models import SSD300, load_model
from fastdet.training import learner
from fastdet.training.capacity import check_capacity
from fastdet.training.reporter import Reporter
from python_tests.models.small import TIMM_BACKBONE
from python_tests.training.small import write_squares


def relabel(file, corners, side=4):
    boxes = (
        f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + side}</xmax><ymax>{y + side}</ymax>" for x, y in corners
    )
    objects = "".join(f"<object><name>red</name><bndbox>{box}</bndbox></object>" for box in boxes)
    file.write_text(f"<annotation>{objects}</annotation>")


def f1_of(predictions, split):
    """Each image has one object, so a hit is any close box of its class."""
    hits = sum(
        bool(
            (
                (fastdet.ops.box_iou(own.boxes, torch.from_numpy(truth.boxes))[:, 0] >= 0.5)
                & (own.labels == truth.labels[0])
            ).any()
        )
        for own, truth in zip(predictions, split, strict=True)
    )
    return 2 * hits / (len(split) + sum(len(own.names) for own in predictions))


def test_prediction_uses_the_threshold_with_the_best_validation_f1(train, run, tmp_path):
    data = write_squares(tmp_path / "data", train=40, val=20)
    result = train(data=data, epochs=12, learning_rate=0.01, precision="float32")
    val = read_dataset(data).split("val")

    def f1_at(**threshold):
        return f1_of(fastdet.load(run, precision="float32", **threshold)([own.path for own in val]), val)

    assert load_model(run).min_score == result.min_score != 0.5
    assert f1_at() == pytest.approx(result.f1)
    assert all(f1_at(min_score=score) <= result.f1 + 1e-9 for score in (0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7))


def test_the_cap_has_room_for_the_most_crowded_image(train, run, tmp_path):
    data = write_squares(tmp_path / "data")
    relabel(data / "val/0.xml", [(x, y) for x in range(0, 60, 4) for y in range(0, 60, 4)])
    train(data=data, epochs=1)
    assert fastdet.load(run).max_detections == 2 * 225


def test_16_bit_images_share_the_range_of_the_training_images(train, run, tmp_path, monkeypatch):
    data = write_squares(tmp_path / "data")
    for file in data.rglob("*.png"):
        warmest = 8200 if file.stem == "0" else 8000
        Image.fromarray(np.linspace(7800, warmest, 64 * 64).reshape(64, 64).astype(np.uint16)).save(file)
    brightest, step = set(), learner.Learner.step

    def note_levels(self, batch, *rest):
        brightest.update(batch[0].amax(dim=(1, 2, 3)).tolist())
        return step(self, batch, *rest)

    monkeypatch.setattr(learner.Learner, "step", note_levels)
    train(data=data, epochs=1, augmentation="none")
    assert load_model(run).pixel_format.range == (7800, 8200)
    assert sorted(brightest) == pytest.approx([127, 255], abs=6)  # resizing blurs the last row
    ((frame, _),) = fastdet.load(run).stream_with_frames(data / "val/1.png")
    assert frame.read().max() == 127


def test_yolo_is_refused_where_most_boxes_lose_their_cell(train, run, tmp_path, capsys):
    data = write_squares(tmp_path / "data")
    relabel(data / "train/0.xml", [(0, 0), (8, 8), (16, 16)])
    train(tmp_path / "few", data, epochs=1)
    assert "cannot learn 17% of the training boxes" in capsys.readouterr().err  # 2 of 12

    for file in (data / "train").glob("*.xml"):
        relabel(file, [(0, 0), (8, 8), (16, 16)])
    with pytest.raises(FastdetError, match=r"cannot learn 67%.*ssd300.*--grid-size"):
        train(data=data, epochs=1)
    assert not run.exists()
    assert train(data=data, epochs=1, grid_size=8).history


def test_boxes_too_small_for_ssds_priors_are_mentioned(tmp_path, capsys):
    data = write_squares(tmp_path / "data")
    relabel(data / "train/0.xml", [(30, 30)], side=2)
    check_capacity(SSD300(2, TIMM_BACKBONE), read_dataset(data).split("train"), Reporter(False))
    assert "SSD300 cannot represent 10%" in capsys.readouterr().err
