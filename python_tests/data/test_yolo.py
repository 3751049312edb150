import shutil

import pytest

from fastdet.data import DatasetError, read_dataset

from .writers import (
    CAT,
    DOG,
    SCENES,
    causes,
    scenes_of,
    write,
    write_image,
    write_scenes,
    write_yolo,
    yolo_rows,
)


@pytest.fixture
def root(tmp_path):
    return write_yolo(tmp_path)


@pytest.mark.parametrize(
    "row",
    [
        "0 0.125 0.125 0.375 0.25 0.25 0.625",
        "0 0.125 0.125 0.375 0.125 0.375 0.625 0.125 0.625",
        "# a remark\n0.0\t2.5e-1  0.375 .25 0.5",
    ],
)
def test_polygons_and_other_spellings_of_a_row(root, row):
    write(root / "labels/val/a.txt", row)
    assert scenes_of(read_dataset(root)) == SCENES


def test_pose_rows_give_their_box(root):
    write(root / "labels/val/a.txt", "0 0.25 0.375 0.25 0.5 0.9 0.9 2 0.1 0.1 2")
    write(root / "data.yaml", (root / "data.yaml").read_text() + "kpt_shape: [2, 3]\n")
    assert scenes_of(read_dataset(root)) == SCENES


def test_a_missing_label_file_is_background_and_an_orphan_is_reported(root):
    (root / "labels/train/empty.txt").unlink()
    write(root / "labels/train/orphan.txt", yolo_rows([DOG]))
    dataset = read_dataset(root)
    assert scenes_of(dataset) == SCENES
    assert causes(dataset) == f"{root}/labels/train/orphan.txt: has no image of the same name; skipped"


def test_a_split_without_any_labels_is_reported(root):
    shutil.rmtree(root / "labels/test")
    assert "nor has any other image of `test`" in causes(read_dataset(root))


def test_boxes_are_clipped_or_dropped(root):
    write(root / "labels/val/a.txt", "0 1 0.5 0.5 0.5\n\n1 0.5 0.5 0 0.5")
    dataset = read_dataset(root)
    assert scenes_of(dataset)["val"] == {"a": [("dog", (48, 8, 64, 24))]}
    assert sorted((problem.line, problem.cause.rpartition(" ")[2]) for problem in dataset.problems) == [
        (1, "clipped"),
        (3, "dropped"),
    ]


def test_one_error_lists_every_broken_row(root):
    rows = {
        "0 16 12 16 16": "16 looks like pixels",
        "2 0.5 0.5 0.1 0.1": "unknown class 2",
        "-1 0.5 0.5 0.1 0.1": "unknown class -1",
        "0.5 0.5 0.5 0.1 0.1": "unknown class 0.5",
        "0 0.5 0.5 0.1": "has 4 values",
        "0 0.5 0.5 0.1 0.1 0.5 0.5 1": "`kpt_shape` in the YAML file, a pose, but has 8 values",
        "0 0,5 0,5 0,1 0,1": "numbers separated by spaces",
        "0 0.5 nan 0.1 0.1": "not a usable number",
        "0 0.1 0.1 0.5 nan 0.9 0.9": "not a usable number",
    }
    write(root / "labels/train/b.txt", "\n".join(rows))
    write(root / "labels/val/a.txt", yolo_rows([DOG]).encode("utf-16"))
    with pytest.raises(DatasetError, match=r"val/a\.txt:1: is not UTF-8") as caught:
        read_dataset(root)
    found = {problem.line: problem.cause for problem in caught.value.problems if problem.file.endswith("b.txt")}
    for line, cause in enumerate(rows.values(), 1):
        assert cause in found[line]


def test_names_stay_as_written(root):
    write(root / "data.yaml", "train: images/train\nval: images/val\ntest:\nnames: [no, 007, null]")
    dataset = read_dataset(root)
    assert (dataset.classes, dataset.problems) == (("no", "007", "null"), ())


def test_without_names_classes_are_their_ids(root):
    (root / "data.yaml").unlink()
    write_image(root / "preview.jpg")
    dataset = read_dataset(root)
    assert (dataset.classes, [len(split) for split in dataset.splits.values()]) == (("0", "1"), [3, 1, 1])
    assert "named by their ids" in causes(dataset)


def test_an_empty_class_list_is_named_as_the_cause(root):
    (root / "data.yaml").unlink()
    write(root / "classes.txt", "\n")
    with pytest.raises(DatasetError, match=r"^\S*classes\.txt: is empty"):
        read_dataset(root)


def test_a_blank_line_among_the_classes_does_not_shift_their_ids(root):
    (root / "data.yaml").unlink()
    for text in ("dog\r\r\ncat\r\r\nbird\r\r\n", "\ndog\ncat\nbird\n\n\n"):
        write(root / "classes.txt", text)
        assert scenes_of(read_dataset(root)) == SCENES
    write(root / "classes.txt", "dog\ncat\n\nbird\n")
    with pytest.raises(DatasetError, match=r"^\S*classes\.txt:3: is blank, so the ids"):
        read_dataset(root)


@pytest.mark.parametrize(
    ("source", "used", "other"), [("images", "a.jpg", "a.png"), ("list.txt", "a.png", "a.jpg")], ids=["folder", "list"]
)
def test_an_image_that_shares_a_label_files_stem_is_never_background(tmp_path, source, used, other):
    for name in (used, other):
        write_image(tmp_path / "images" / name)
    write(tmp_path / "labels/a.txt", yolo_rows([DOG]))
    write(tmp_path / "list.txt", f"images/{used}")
    write(tmp_path / "data.yaml", f"train: {source}\nnames: [dog, cat]")
    dataset = read_dataset(tmp_path)
    assert [(record.path.name, record.boxes.tolist()) for record in dataset.splits["train"]] == [(used, [list(DOG[1])])]
    assert f"{other}: has the same stem as another image" in causes(dataset)


def test_only_backgrounds_and_no_names(tmp_path):
    write_scenes(tmp_path, "{stem}.jpg", "{stem}.txt", yolo_rows, {"": {"a": []}})
    assert scenes_of(read_dataset(tmp_path)) == {"all": {"a": []}}


def test_a_split_that_is_listed_but_absent_does_not_take_anothers_images(root):
    write(root / "data.yaml", "train: images/train\ntest: ../test/images\nnames: [dog, cat]")
    dataset = read_dataset(root)
    assert list(dataset.splits) == ["train"]
    assert "no images at '../test/images'" in causes(dataset)


def test_the_yaml_file_may_lie_outside_the_set(tmp_path):
    write_yolo(tmp_path / "sets/pets")
    sources = "".join(f"{split}: images/{split}\n" for split in SCENES)
    file = write(tmp_path / "configs/pets.yml", f"path: ../sets/pets\n{sources}names: [dog, cat]\ndownload: exit 1")
    assert scenes_of(read_dataset(file)) == SCENES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("train: images/train\nnames: [dog", "not usable YAML"),
        ("train: images/train\nnames: dog", "`names` must be a list"),
        ("train: images/train\nnames: {zero: dog}", "entry 'zero'"),
        ("train: {a: b}\nnames: [dog, cat]", "`train` must be a path"),
        ("train: pictures\nval: images/val\nnames: [dog, cat]", "no images at 'pictures'"),
        ("train: images/train\nnc: many", "`nc` must be the number of classes"),
        ("names: [dog, cat]\n# 猫和狗".encode("gbk"), "is not UTF-8 text, in line 2"),
    ],
)
def test_broken_descriptions_name_their_cause(root, content, cause):
    write(root / "data.yaml", content)
    with pytest.raises(DatasetError, match=rf"data\.yaml: .*{cause}"):
        read_dataset(root)


@pytest.mark.parametrize("has_yaml", [True, False])
def test_label_files_named_like_a_licence_or_readme_are_read(tmp_path, has_yaml):
    scenes = {"train": {"license_plate_1": [DOG], "Licensed_car2": [CAT], "readme_sign": [DOG]}}
    write_scenes(tmp_path, "{split}/{stem}.jpg", "{split}/{stem}.txt", yolo_rows, scenes)
    write(tmp_path / "train/LICENSE.txt", "Free for all")
    write(tmp_path / "data.yaml", ("train: train\n" if has_yaml else "") + "names: [dog, cat]")
    dataset = read_dataset(tmp_path)
    assert (scenes_of(dataset), dataset.problems) == (scenes, ())


def test_images_that_the_yaml_file_gives_to_val_stay_out_of_an_unlisted_test(root):
    write(root / "data.yaml", "train: images/train\nval: images/test\nnames: [dog, cat]")
    assert scenes_of(read_dataset(root)) == {"train": SCENES["train"], "val": SCENES["test"]}


@pytest.mark.parametrize("sixth", ["0.91", "37"])
def test_a_sixth_value_is_a_score_or_a_track(root, sixth):
    write(root / "labels/val/a.txt", f"{yolo_rows([DOG]).strip()} {sixth}")
    dataset = read_dataset(root)
    assert scenes_of(dataset) == SCENES
    assert "a.txt:1: a sixth value" in causes(dataset)


def test_a_count_without_names_declares_the_ids_unless_a_list_names_them(root):
    write(root / "data.yaml", "train: images/train\nval: images/val\nnc: 3")
    assert read_dataset(root).classes == ("0", "1", "2")
    write(root / "classes.txt", "dog\ncat\nbird")
    assert scenes_of(read_dataset(root)) == SCENES


def test_a_labelled_gif_is_read(root):
    (root / "images/val/a.jpg").unlink()
    write_image(root / "images/val/a.gif")
    assert scenes_of(read_dataset(root)) == SCENES


def test_predictions_do_not_pass_for_the_labels_of_a_split_without_any(root):
    (root / "runs").mkdir()
    (root / "labels/test").rename(root / "runs/test")
    dataset = read_dataset(root)
    assert scenes_of(dataset)["test"] == {"c": []}
    assert "c.txt: is in no split's `labels` folder" in causes(dataset)
