import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lxml import etree
from PIL import Image
from pycocotools.coco import COCO

from fastdet.data import check_dataset, read_dataset, read_image
from fastdet.data.class_names import tidy
from fastdet.errors import FastdetError
from fastdet.prediction import Prediction, predict_files
from fastdet.prediction.plan import find_inputs
from fastdet.prediction.prelabels import Prelabels
from python_tests.colour_detector import GREEN, RED, save, save_video, scene
from python_tests.data.writers import write_xml_folders

FORMATS = ["yolo", "voc", "coco"]
CLASSES = ["K", "k", "a b", "x,y", "7", "犬", "<b>&amp;", "no", "a: b", "# c", "null", "'\"", "line\nbreak", "$x$"]
STEMS = ["a", "A", "a-2", "a 1", "b 0", "a.jpg", "a.txt", "#x", '"q"', "a%20b", "a b", "é", "e\u0301", "a\\b", "a\nb"]
STEMS += [" a ", "classes", "train", "test", "labels", "val_a", "<&>", os.fsdecode(b"caf\xe9"), "x" * 240, ".hidden"]
FOLDERS = ["", "train/", "val/", "test_tube/", "images/", "prelabels/", "y" * 100 + "/"]

hundredths = st.tuples(st.integers(0, 1000), st.integers(0, 1000), st.integers(1101, 2400), st.integers(1101, 2400))
objects = st.lists(st.tuples(st.integers(0, 2), hundredths), max_size=3, unique=True)
paths = st.builds("{}{}{}".format, *map(st.sampled_from, (FOLDERS, STEMS, [".jpg", ".JPG", ".png"])))
images = st.dictionaries(paths, st.tuples(st.sampled_from([1, 3, 6, 8]), objects), min_size=1, max_size=5)


def prediction_of(path, own, classes):
    labels = torch.tensor([label for label, _ in own], dtype=torch.int64)
    boxes = torch.tensor([box for _, box in own]).reshape(-1, 4) / 100
    size = read_image(path).shape[1::-1]
    return Prediction(boxes, torch.ones(len(own)), labels, [classes[n] for n in labels], size, path, None, False, 1)


def write(format, folder, inputs, classes, predictions):
    with Prelabels(format, folder, inputs, classes).writing() as add:
        for prediction in predictions:
            add(prediction)


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=40)
@given(images=images, classes=st.lists(st.sampled_from(CLASSES), min_size=3, max_size=3, unique=True))
@example(images={f"{stem}.jpg": (6, [(0, (0, 0, 2400, 2400))]) for stem in STEMS}, classes=CLASSES)
@example(images={"a 1.jpg": (1, []), "b 0.jpg": (1, [(1, (0, 0, 1200, 1200))])}, classes=["K", "k"])
def test_prelabels_read_back_as_the_same_boxes(format, images, classes):
    with TemporaryDirectory() as folder:
        root, predictions = Path(folder), []
        for number, (name, (orientation, own)) in enumerate(images.items()):
            (path := root / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            exif = Image.Exif()
            exif[274], exif[270] = orientation, str(number)  # each file's bytes are its own
            Image.new("RGB", (40, 24)).save(path, exif=exif)
            predictions.append(prediction_of(path, own, classes))
        inputs = {own.path: own.path.relative_to(root / "in") for own in predictions}
        write(format, root / "prelabels", inputs, classes, predictions)

        dataset = read_dataset(root / "prelabels")
        assert (dataset.problems, dataset.formats[0], list(dataset.splits)) == ((), format, ["train"])
        split = dataset.split("train")
        records = {record.path.read_bytes(): record for record in split}
        assert len(records) == len(predictions)
        for prediction in predictions:
            record = records[prediction.path.read_bytes()]
            assert [split.classes[label] for label in record.labels] == list(map(tidy, prediction.names))
            np.testing.assert_allclose(record.boxes, prediction.boxes, atol=1e-3)


@pytest.fixture
def photos(tmp_path):
    save(scene((1, 2, GREEN)), tmp_path / "photos/day 1/a.PNG")
    save(scene(), tmp_path / "photos/empty.png")
    return tmp_path / "photos"


def test_each_format_has_the_layout_and_numbers_that_labelling_tools_import(predictor, photos, tmp_path):
    roots = {name: predict_files(predictor, photos, tmp_path / name, labels=name).prelabels_path for name in FORMATS}

    yolo = roots["yolo"] / "train"
    assert (yolo / "images/day 1_a.png").read_bytes() == (photos / "day 1/a.PNG").read_bytes()
    assert (yolo / "labels/day 1_a.txt").read_text() == "1 0.3750000 0.6250000 0.2500000 0.2500000\n"
    assert (yolo / "labels/empty.txt").read_text() == ""
    assert (yolo / "classes.txt").read_text() == (yolo / "labels/classes.txt").read_text() == "red\ngreen\n"

    voc = etree.parse(roots["voc"] / "Annotations/day 1_a.xml")
    assert [float(corner.text) for corner in voc.find("object/bndbox")] == [41, 41, 80, 60]
    assert (voc.findtext("filename"), voc.findtext("object/name")) == ("day 1_a.png", "green")
    assert (roots["voc"] / "labelmap.txt").read_text() == "red:::\ngreen:::\n"

    coco = COCO(roots["coco"] / "annotations/instances_train.json")
    (annotation,) = coco.anns.values()
    assert (annotation["bbox"], coco.cats[annotation["category_id"]]["name"]) == ([40, 40, 40, 20], "green")
    assert (len(coco.imgs), coco.imgs[annotation["image_id"]]["file_name"]) == (2, "day 1_a.png")


@pytest.mark.parametrize("format", FORMATS)
def test_the_whole_output_folder_reads_as_its_prelabels(predictor, photos, tmp_path, format):
    predict_files(predictor, photos, tmp_path / "out", labels=format, coco=True)
    dataset = read_dataset(tmp_path / "out")
    assert (dataset.problems, len(dataset.split("train")), len(dataset.split("train").boxes)) == ((), 2, 1)


@pytest.mark.parametrize("format", FORMATS)
def test_prelabels_join_a_set_only_once_a_person_says_so(predictor, photos, tmp_path, format):
    write_xml_folders(data := tmp_path / "data")
    before = check_dataset(data).to_json()
    folder = predict_files(predictor, photos, data / "found", labels=format).prelabels_path
    after = check_dataset(data)
    assert [after.to_json()[key] for key in ("splits", "classes")] == [before["splits"], before["classes"]]
    assert "holds a model's pre-labels" in str(after)
    assert not any("prelabels" in file.parts for file in find_inputs([data]))
    (folder / "MODEL-LABELLED.md").unlink()
    assert sum("prelabels" in file.parts for file in find_inputs([data])) == 2


def test_labels_are_never_replaced(predictor, photos, tmp_path, monkeypatch):
    out = tmp_path / "out"
    corrected = predict_files(predictor, photos, out, labels="yolo").prelabels_path / "train/labels/empty.txt"
    corrected.write_text("0 0.5 0.5 0.1 0.1\n")
    save(scene((0, 0, RED)), photos / "prelabels/train/images/empty.png")
    predict_files(predictor, photos, out, overwrite=True)
    assert not read_image(out / "prelabels/train/images/empty.png").any()

    monkeypatch.setattr(predictor, "stream_with_frames", None)  # refused before any prediction
    for format in FORMATS:
        with pytest.raises(FastdetError, match="never replaced"):
            predict_files(predictor, photos, out, labels=format, overwrite=True)
    assert corrected.read_text() == "0 0.5 0.5 0.1 0.1\n"


def test_a_folder_that_appears_meanwhile_is_kept(photos, tmp_path):
    def predictions():
        save(scene(), tmp_path / "prelabels/mine.png")
        yield prediction_of(photos / "empty.png", [], ["a"])

    with pytest.raises(FastdetError, match="Cannot write"):
        write("voc", tmp_path / "prelabels", find_inputs([photos]), ["a"], predictions())
    assert (os.listdir(tmp_path / "prelabels"), sorted(os.listdir(tmp_path))) == (["mine.png"], ["photos", "prelabels"])


def test_unreadable_images_and_slivers_are_left_out(predictor, photos, tmp_path):
    (broken := photos / "broken.jpg").write_text("no image")
    assert predict_files(predictor, broken, tmp_path / "none", labels="voc").prelabels_path is None
    assert os.listdir(tmp_path / "none") == ["detections.json"]
    report = predict_files(predictor, photos, tmp_path / "out", labels="coco")
    assert (len(report.failures), len(read_dataset(report.prelabels_path).split("train"))) == (1, 2)

    slivers = prediction_of(photos / "empty.png", [(0, (0, 0, 100, 900)), (0, (0, 0, 101, 900))], ["a:b"])
    write("voc", tmp_path / "thin", find_inputs([photos]), ["a:b"], [slivers])
    dataset = read_dataset(tmp_path / "thin")
    assert (dataset.problems, len(dataset.split("train").boxes)) == ((), 1)
    assert json.loads((tmp_path / "thin/dataset_meta.json").read_text()) == {"labels": ["a:b"]}


def test_what_cannot_be_labelled_is_refused_before_any_work(predictor, photos, tmp_path):
    predict_files(predictor, photos, tmp_path / "drawn")
    clip = save_video([scene()], tmp_path / "clip.mp4")
    cases = [(clip, "voc", "is a video"), (tmp_path / "drawn", "voc", "drawn by fastdet"), (photos, "csv", "one of")]
    for source, format, message in cases:
        with pytest.raises(FastdetError, match=message):
            predict_files(predictor, source, tmp_path / "out", labels=format)
    with pytest.raises(FastdetError, match="class name"):
        Prelabels("voc", tmp_path / "out", {}, ["a\uffff"])
    assert not (tmp_path / "out").exists()
