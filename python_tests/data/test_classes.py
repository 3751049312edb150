"""Which names are one class."""

import pytest
import torch

import fastdet
from fastdet.data import read_class_names, read_dataset
from fastdet.data.class_names import match_classes
from fastdet.errors import FastdetError
from fastdet.prediction.results import category_ids_of

from .writers import (
    CAT,
    DOG,
    causes,
    coco_document,
    cvat_xml,
    scenes_of,
    voc_xml,
    write,
    write_image,
    write_json,
    yolo_rows,
)

KINGS = [("K", DOG[1]), ("k", CAT[1])]
ROWS = yolo_rows(KINGS, ("K", "k"))


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": ROWS, "classes.txt": "K\nk"},
        {"a.txt": ROWS, "data.yaml": "names: {0: K, 1: k}"},
        {"coco.json": coco_document({"a": KINGS}, ids=(("K", 1), ("k", 2)))},
        {"annotations.xml": cvat_xml({"default": {"a": KINGS}}, classes="Kk")},
        {"a.xml": voc_xml(KINGS), "classes.txt": "k\nK"},
        {"a.xml": voc_xml(KINGS), "labelmap.txt": "K:1,2,3::\nk:4,5,6::"},
        {"a.xml": voc_xml(KINGS), "pascal_label_map.pbtxt": "item {\n id: 1\n name: 'K'\n}\nitem {\n name: 'k'\n}"},
    ],
)
def test_separately_declared_classes_stay_apart(tmp_path, files):
    write_image(tmp_path / "a.jpg")
    for name, content in files.items():
        (write if isinstance(content, str) else write_json)(tmp_path / name, content)
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, scenes_of(dataset), dataset.problems) == (("K", "k"), {"all": {"a": KINGS}}, ())


def read_lists(root, **lists):
    for split, names in lists.items():
        write_image(root / split / "a.jpg")
        write(root / split / "a.txt", yolo_rows([DOG]))
        write(root / split / "classes.txt", "\n".join(names))
    return read_dataset(root)


def test_spellings_merge_across_lists_unless_any_list_has_both(tmp_path):
    merged = read_lists(tmp_path, train="K", val="k")
    assert (merged.classes, "'k' is read as the class 'K'" in causes(merged)) == (("K",), True)
    apart = read_lists(tmp_path, test="kK")
    assert [split.classes[split.labels[0]] for split in apart.splits.values()] == ["K", "k", "k"]


def test_a_name_with_two_ids_is_two_classes(tmp_path):
    assert read_lists(tmp_path, train=["crane", "crane (2)", "crane"]).classes == ("crane", "crane (2)", "crane (3)")


@pytest.mark.parametrize(
    ("names", "known", "positions"),
    [("Kk", "kK", [1, 0]), ("k", "Kk", [1]), ("Kk", "k", [None, 0]), ("Kq", "Qk", [1, 0])],
)
def test_case_counts_only_where_one_side_tells_classes_apart_by_it(names, known, positions):
    assert match_classes(names, known) == positions


def test_scoring_keeps_them_apart(tmp_path):
    write_image(tmp_path / "a.jpg")
    split = read_dataset(write_json(tmp_path / "b.json", coco_document({"a": KINGS}, ids=(("K", 4), ("k", 9)))))
    split = split.splits["all"]
    classes = read_class_names(write(tmp_path / "order.yaml", "classes: [k, K]"))
    assert (split.with_classes(classes).labels.tolist(), category_ids_of(split, classes)) == ([1, 0], [9, 4])
    with pytest.raises(FastdetError, match=r"the classes \['K'\]"):
        split.with_classes(["k"])


def test_fine_tuning_keeps_them_apart():
    model = fastdet.YOLOv1(2, "tiny", classes=["K", "k"], grid_size=1, boxes_per_cell=1, input_size=32)
    with torch.no_grad():
        model.head[-1].bias[:2] = torch.tensor([3.0, 5.0])
    assert model.with_classes(["k", "K"]).head[-1].bias[:2].tolist() == [5, 3]
