import json

import pytest
import torch

import fastdet
from fastdet.data import read_dataset
from fastdet.errors import FastdetError
from fastdet.evaluation import format_scores, plot_curves, score_detections
from fastdet.models import YOLOv1, save_model
from python_tests.colour_detector import colour_detector, save, save_coco_split, scene


@pytest.fixture
def run(tmp_path):
    save_model(colour_detector(), tmp_path / "model.safetensors", {"seed": 7, "train_split": "train"})
    return tmp_path / "model.safetensors"


def test_classes_match_by_name_and_original_ids_come_back(run, tmp_path):
    save_coco_split(tmp_path / "data/test", 3)  # a set without the run's training split
    scores = fastdet.evaluate(run, tmp_path / "data", "test", coco_results=tmp_path / "results.json")
    assert {name: row.ap for name, row in scores.per_class.items()} == {"red": pytest.approx(1), "green": 0}
    rows = json.loads((tmp_path / "results.json").read_text())
    assert [(row["image_id"], row["category_id"]) for row in rows] == [(100, 17), (101, 17), (102, 17)]


def test_val_means_the_images_that_the_run_held_out(run, tmp_path, capsys):
    data = save_coco_split(tmp_path / "data/train", 30).parent
    fastdet.evaluate(run, data, coco_results=tmp_path / "results.json")
    scored = [row["image_id"] for row in json.loads((tmp_path / "results.json").read_text())]
    held_out = {seed: [own.image_id for own in read_dataset(data, seed=seed).for_training()[1]] for seed in (0, 7)}
    assert held_out[0] != held_out[7] == scored
    assert "3 of 30 training images are held out" in capsys.readouterr().err


def test_val_images_that_the_run_trained_on_are_not_scored_as_val(tmp_path):
    save_coco_split(tmp_path / "data/train", 4)
    save_coco_split(tmp_path / "data/val", 10)
    save_model(colour_detector(), tmp_path / "model.safetensors", {"seed": 0, "train_split": "val"})
    assert fastdet.evaluate(tmp_path, tmp_path / "data").images == 1


@pytest.mark.parametrize(
    ("folder", "split", "images"),
    [("test", "val", 10), ("test", "test", 10), ("valid", "val", 10), ("train", "val", 1)],
)
def test_a_splits_own_folder_is_scored_whole(run, tmp_path, folder, split, images):
    assert fastdet.evaluate(run, save_coco_split(tmp_path / folder, 10), split).images == images


def test_objects_of_a_class_that_the_model_lacks_are_an_error(run, tmp_path):
    file = save_coco_split(tmp_path / "data/val", 1) / "annotations.json"
    file.write_text(file.read_text().replace("Green", "lime"))
    with pytest.raises(FastdetError, match="lime"):
        fastdet.evaluate(run, tmp_path / "data")


def test_the_classes_that_training_left_out_are_background(tmp_path):
    model = colour_detector().with_classes(["red"]).eval()
    save_model(model, tmp_path / "model.safetensors", {"background_classes": ["green"]})
    data = save_coco_split(tmp_path / "val", 3)
    scores = fastdet.evaluate(tmp_path, data, coco_results=tmp_path / "results.json", report=tmp_path / "report")
    assert (list(scores.per_class), scores.ap, scores.recall) == (["red"], pytest.approx(1), 1)
    assert {row["category_id"] for row in json.loads((tmp_path / "results.json").read_text())} == {17}


def test_the_table_and_plot_name_their_protocol_and_keep_class_names_as_text(tmp_path):
    image, name = {"boxes": [[0, 0, 9, 9]], "scores": [0.9], "labels": [0]}, r"_$\bad{$"
    scores = score_detections([image], [image], [name])
    header, row, *_ = (table := format_scores(scores)).splitlines()
    assert " ".join(header.split()) == "class objects COCO AP COCO AP50 VOC all-point VOC 11-point precision recall F1"
    assert row.split() == [name, "1", *["1.000"] * 7]
    assert "AP small 1.000 AP medium -" in " ".join(table.split())
    plot_curves(scores, tmp_path / "curves.svg")
    assert f"1.000  {name}" in (tmp_path / "curves.svg").read_text()
    with pytest.raises(FastdetError, match=r"ends in \.png"):
        plot_curves(scores, tmp_path / "curves")


def test_a_perfect_detector_of_crowded_images_scores_1(tmp_path):
    model = YOLOv1(1, "tiny", classes=["dot"], grid_size=16, boxes_per_cell=1, input_size=64).eval()
    model.head[-1].weight.data.zero_()
    model.head[-1].bias.data = torch.tensor([1, 0.9, 0.5, 0.5, 0.25, 0.25])  # each cell's box is the cell
    save_model(model, tmp_path / "model.safetensors")
    save(scene(), tmp_path / "val/a.png")
    rows = (f"0 {(x + 0.5) / 16} {(y + 0.5) / 16} 0.0625 0.0625\n" for x in range(16) for y in range(16))
    (tmp_path / "val/a.txt").write_text("".join(rows))
    (tmp_path / "val/classes.txt").write_text("dot\n")
    scores = fastdet.evaluate(tmp_path, tmp_path / "val", precision="float32")
    assert (scores.voc_map, scores.ap, scores.coco["ar100"]) == pytest.approx((1, 1, 100 / 256))
    assert "up to 512 detections" in format_scores(scores)
    assert fastdet.evaluate(tmp_path, tmp_path / "val", max_detections=64).voc_map == 0.25


def test_letters_that_the_font_lacks_get_one_plain_note(tmp_path, capsys, recwarn):
    image = {"boxes": [[0, 0, 9, 9]], "labels": [0], "scores": [1]}
    plot_curves(fastdet.score_detections([image], [image], ["\U000f0000\U000f0001"]), tmp_path / "curves.png")
    assert (len(recwarn), capsys.readouterr().err.count("lacks letters")) == (0, 1)
