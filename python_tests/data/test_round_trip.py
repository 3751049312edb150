"""A generated set with awkward names reads back exactly from every format, or is refused with the cause."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.data import DatasetError, read_dataset

from . import writers
from .writers import write, write_json

CLASSES = ["K", "k", "dog", "a b", "x,y", "7", "犬"]
STEMS = ["a", "A", "a (1)", "a 1", "a.b", "[x]", "a%20b", "é", "train", "test", "classes", "dog_val"]
FOLDERS = ["", "train/", "test_tube/", "beaker/", "my images/", "[1]/"]

corners = st.tuples(st.integers(0, 30), st.integers(0, 14), st.integers(32, 64), st.integers(16, 32))
objects = st.lists(st.tuples(st.sampled_from(CLASSES), corners), max_size=3, unique=True)
stems = st.builds(str.__add__, st.sampled_from(FOLDERS), st.sampled_from(STEMS))
images = st.dictionaries(stems, st.tuples(st.sampled_from([".jpg", ".PNG", ".gif"]), objects), min_size=1, max_size=4)
sets = st.one_of(st.fixed_dictionaries({"": images}), st.fixed_dictionaries({"train": images, "val": images}))


def by_name(own):
    return {stem + suffix: objects for stem, (suffix, objects) in own.items()}


def yolo_rows(objects):
    return writers.yolo_rows(objects, CLASSES)


# Each writes one split's labels, and returns the folder for its images.
def voc_beside(root, split, own):
    for stem, (_, objects) in own.items():
        write(root / split / f"{stem}.xml", writers.voc_xml(objects))
    return root / split


def voc_lists(root, split, own):
    for stem, (_, objects) in own.items():
        write(root / f"VOC{len(split)}/Annotations/{stem}.xml", writers.voc_xml(objects))
    if split:
        write(root / f"VOC{len(split)}/ImageSets/Main/{split}.txt", "\n".join(own))
    return root / f"VOC{len(split)}/JPEGImages"


def coco(root, split, own):
    document = writers.coco_document(by_name(own), "{}", [(name, id) for id, name in enumerate(CLASSES)])
    write_json(root / (f"annotations/instances_{split}.json" if split else "result.json"), document)
    return root / "images" / split


def yolo_bare(root, split, own):
    for stem, (_, objects) in own.items():
        write(root / "labels" / split / f"{stem}.txt", yolo_rows(objects))
    return root / "images" / split


def yolo_described(root, split, own):
    sources = "train: images/train\nval: val.txt\n" if split else ""
    write(root / "data.yaml", f"{sources}names: {CLASSES}")
    if split == "val":
        write(root / "val.txt", "".join(f"./images/val/{name}\n" for name in by_name(own)))
    return yolo_bare(root, split, own)


def labelme(root, split, own):
    for stem, (suffix, objects) in own.items():
        write_json(root / split / f"{stem}.json", writers.labelme_document(objects, Path(stem + suffix).name))
    return root / split


def cvat(root, split, own):
    write(root / split / "annotations.xml", writers.cvat_xml({"default": by_name(own)}, "{}", CLASSES))
    return root / split / "images"


def table(root, split, own):
    write(root / f"{split}_labels.csv", writers.csv_table(by_name(own), "{}"))
    return root / split


@pytest.mark.parametrize("writer", [voc_beside, voc_lists, coco, yolo_bare, yolo_described, labelme, cvat, table])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(sets)
def test_round_trip(writer, splits):
    with TemporaryDirectory() as folder:
        root, expected = Path(folder), {}
        write(root / "pets.names", "\n".join(CLASSES))
        for split, own in splits.items():
            home = writer(root, split, own)
            for name, objects in by_name(own).items():
                expected[writers.write_image(home / name)] = split or "all", objects
        has_train_folder = any(stem.startswith("train/") for stem in splits.get("", ()))
        try:
            dataset = read_dataset(root)
        except DatasetError as error:
            refusal = str(error)
        else:
            refusal = None
    if refusal:
        assert has_train_folder
        assert "split, or a folder like the others beside it" in refusal
        return
    found = {
        record.path: ("all" if has_train_folder and name == "train" else name, writers.objects_of(record, own.classes))
        for name, own in dataset.splits.items()
        for record in own
    }
    assert found == expected
    boxes = sum(len(objects) for _, objects in expected.values())
    assert (dataset.totals.images.found, dataset.totals.boxes.found) == (len(expected), boxes)
