"""Every image, label file and box is used, or counted with its reason."""

import shutil
from typing import get_args

import pytest

from fastdet.data import DatasetError, check_dataset, read_dataset
from fastdet.errors import FastdetError
from fastdet.training.settings import Format

from .writers import (
    CAT,
    DOG,
    LAYOUT_WRITERS,
    SCENES,
    causes,
    coco_document,
    scenes_of,
    voc_xml,
    write,
    write_coco,
    write_csv,
    write_image,
    write_json,
    write_one,
    write_pascal_voc,
    write_scenes,
    write_xml_folders,
    write_yolo,
    yolo_rows,
)


def test_everything_in_an_untidy_set_is_counted(tmp_path):
    write_pascal_voc(tmp_path)
    write(tmp_path / "Annotations/val-a.xml", voc_xml([DOG, DOG, ("dog", (9, 9, 3, 3)), ("dog", (70, 1, 80, 9))]))
    write(tmp_path / "Annotations/orphan.xml", voc_xml([("bird", DOG[1]), CAT]))
    write(tmp_path / "Annotations/unlisted.xml", voc_xml([CAT]))
    for name in ("JPEGImages/unlisted.jpg", "JPEGImages/new.gif", "SegmentationClass/val-a.png"):
        write_image(tmp_path / name)
    write(tmp_path / "JPEGImages/phone.HEIC", "")
    write(tmp_path / "labels/val-a.txt", yolo_rows([DOG]))
    report = check_dataset(tmp_path)
    images = ["is in no split", "has no labels", "is a segmentation mask", "is in an image format that cannot be read"]
    files = ["has no image of the same name", "adds no image", "is in the yolo format"]
    boxes = dict.fromkeys(["repeats an earlier box", "is empty or inverted", "lies outside its image"], 1)
    assert report.to_json()["totals"] == {
        "images": {"found": 9, "used": 5, "left_out": dict.fromkeys(images, 1)},
        "label_files": {"found": 8, "used": 5, "left_out": dict.fromkeys(files, 1)},
        "boxes": {"found": 12, "used": 6, "left_out": boxes | {"is in a label file that is left out": 3}},
    }
    assert report.classes == ("cat", "dog")
    assert "Boxes: 12 found, 6 used\n  3 left out: is in a label file that is left out\n" in str(report)
    for name in ("orphan.xml", "unlisted.jpg", "new.gif", "phone.HEIC", "val-a.txt", "val-a.xml:4"):
        assert name in causes(report)


@pytest.mark.parametrize("layout", LAYOUT_WRITERS)
def test_pictures_beside_any_layout_are_counted_and_named(tmp_path, layout):
    write_image(layout(tmp_path) / "runs/detect/train/results.png")
    dataset = read_dataset(tmp_path)
    assert (scenes_of(dataset), dataset.totals.images.found, dataset.totals.boxes.found) == (SCENES, 6, 6)
    assert [problem.file for problem in dataset.problems] == [str(tmp_path / "runs/detect/train/results.png")]


def test_coco_boxes_without_an_image_are_counted(tmp_path):
    shutil.rmtree(write_coco(tmp_path) / "test2017")
    document = coco_document(SCENES["train"])
    document["annotations"][0]["image_id"] = 99
    write_json(tmp_path / "annotations/instances_train2017.json", document)
    assert read_dataset(tmp_path).totals.boxes.left_out == {
        "its image is missing": 2,
        "`images` does not list its image": 1,
    }


def test_only_a_box_of_the_same_image_class_and_corners_is_a_twin(tmp_path):
    objects = [DOG, ("cat", DOG[1]), ("dog", (8, 4, 24, 21)), CAT]
    write_one(tmp_path / "first", [*objects, DOG, DOG])
    dataset = read_dataset(write_one(tmp_path / "second", objects).parent)
    assert [len(record.boxes) for record in dataset.splits["all"]] == [4, 4]
    assert [(problem.file, problem.line) for problem in dataset.problems] == [
        (str(tmp_path / "first/a.xml"), line) for line in (7, 8)
    ]


def test_of_formats_that_label_the_same_images_the_first_is_read_unless_another_is_asked_for(tmp_path):
    write_csv(write_xml_folders(tmp_path))
    dataset = read_dataset(tmp_path)
    assert (dataset.layout, "--format csv reads those" in causes(dataset)) == ("voc", True)
    dataset = read_dataset(tmp_path, format="csv")
    assert (dataset.layout, scenes_of(dataset)) == ("csv", SCENES)


def test_a_format_that_labels_only_some_of_the_images_gives_way(tmp_path):
    for stem in ("a", "b", "empty"):
        write(tmp_path / f"images/train/{stem}.xml", voc_xml([DOG]))
    assert scenes_of(read_dataset(write_yolo(tmp_path))) == SCENES
    write(tmp_path / "data.yaml", "names: [dog")
    with pytest.raises(DatasetError, match=r"data\.yaml: is not usable YAML"):
        read_dataset(tmp_path)


def test_formats_that_label_different_images_need_a_choice(tmp_path):
    write_one(tmp_path, [DOG])
    write_scenes(tmp_path, "{stem}.jpg", "{stem}.txt", yolo_rows, {"": {"b": [CAT], "c": [CAT], "d": [CAT]}})
    with pytest.raises(DatasetError, match=r"different images in voc \(1\), yolo \(3\); choose with --format"):
        read_dataset(tmp_path)
    assert scenes_of(read_dataset(tmp_path, format="voc")) == {"all": {"a": [DOG]}}
    with pytest.raises(DatasetError, match="no coco labels"):
        read_dataset(tmp_path, format="coco")
    with pytest.raises(FastdetError, match=f"one of {', '.join(get_args(Format))}; got 'pascal'"):
        read_dataset(tmp_path, format="pascal")
