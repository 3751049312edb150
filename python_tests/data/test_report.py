import json

from fastdet.data import check_dataset

from .writers import (
    CAT,
    DOG,
    causes,
    voc_object,
    voc_xml,
    write,
    write_one,
    write_xml_folders,
    write_yolo,
)

COUNTS = {"train": {"images": 3, "boxes": 3}, "val": {"images": 1, "boxes": 1}, "test": {"images": 1, "boxes": 2}}


def test_counts_include_difficult_boxes_but_not_dropped_ones(tmp_path):
    objects = [voc_object(*DOG, extra="<difficult>1</difficult>"), ("dog", (9, 9, 3, 3))]
    write(write_xml_folders(tmp_path) / "val/a.xml", voc_xml(objects))
    report = check_dataset(tmp_path)
    content = json.loads(json.dumps(report.to_json()))
    assert (content["classes"], content["splits"], content["trainable"]) == (["cat", "dog"], COUNTS, True)
    assert [problem.split(": ")[0] for problem in content["problems"]] == [f"{tmp_path}/val/a.xml:4"]
    rows = [line.split() for line in str(report).splitlines()]
    assert ["cat", "2", "0", "2"] in rows
    assert ["difficult", "or", "crowd", "0", "1", "0"] in rows


def test_a_broken_set_is_still_counted_with_its_errors_first(tmp_path):
    write(write_yolo(tmp_path) / "labels/train/orphan.txt", "")
    write(tmp_path / "labels/train/empty.txt", "7 0.5 0.5 0.5 0.5")
    report = check_dataset(tmp_path)
    assert (report.trainable, report.dataset, report.to_json()["splits"]) == (False, None, COUNTS)
    assert [problem.fatal for problem in report.problems] == [True, False]


def test_a_set_without_training_boxes_cannot_be_trained_on(tmp_path):
    write_one(tmp_path / "train", [])
    write_one(tmp_path / "val", [DOG])
    report = check_dataset(tmp_path)
    assert not report.trainable
    assert "has no boxes to train on" in str(report)


def test_a_class_that_only_validation_has_is_reported(tmp_path):
    write_one(tmp_path / "train", [CAT])
    write_one(tmp_path / "val", [DOG])
    assert "the class 'dog' has no box to train on" in causes(check_dataset(tmp_path))


def test_control_codes_do_not_reach_the_terminal(tmp_path):
    write(write_yolo(tmp_path) / "labels/train/\x1b[2J.txt", "")
    write(tmp_path / "data.yaml", 'train: images/train\nnames: ["\\e[31mdog", cat]')
    text = str(check_dataset(tmp_path))
    assert "\x1b" not in text
    assert "\\x1b[2J.txt" in text
