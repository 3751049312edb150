"""One set of scenes in every layout, and as the labelling tools export it."""

import codecs
import shutil

import pytest

from fastdet.data import DatasetError, read_dataset

from .writers import (
    HEIGHT,
    LAYOUT_WRITERS,
    SCENES,
    WIDTH,
    causes,
    coco_document,
    scenes_of,
    voc_object,
    voc_xml,
    write,
    write_coco,
    write_image,
    write_json,
    write_pascal_voc,
    write_scenes,
    write_yolo,
    yolo_rows,
)


def roboflow_scenes():
    return {"valid" if name == "val" else name: images for name, images in SCENES.items()}


def roboflow_voc(root):
    write(root / "README.roboflow.txt", "exported")
    return write_scenes(root, "{split}/{stem}.jpg", "{split}/{stem}.xml", scenes=roboflow_scenes())


def roboflow_coco(root):
    for split, images in roboflow_scenes().items():
        document = coco_document(images, ids=(("pets", 0), ("cat", 1), ("dog", 2)))
        for category in document["categories"]:
            category["supercategory"] = "pets" if category["id"] else "none"
        write_json(root / split / "_annotations.coco.json", document)
    return write_scenes(root, "{split}/{stem}.jpg", scenes=roboflow_scenes())


def roboflow_yolo(root):
    write_image(root.parent / "train/images/neighbour.jpg")
    sources = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write(root / "data.yaml", sources + "\nnc: 2\nnames: ['dog', 'cat']\n\nroboflow:\n  version: 1\n")
    write(root / "README.dataset.txt", "exported")
    return write_scenes(root, "{split}/images/{stem}.jpg", "{split}/labels/{stem}.txt", yolo_rows, roboflow_scenes())


def older_roboflow_yolo(root):
    write(roboflow_yolo(root) / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [dog, cat]\n")
    return root


def yolo_with_val_for_valid(root):
    write(roboflow_yolo(root) / "data.yaml", "train: train/images\nval: val/images\ntest:\nnames: [dog, cat]\n")
    return root


def yolo_beside_a_network_configuration(root):
    (write_yolo(root) / "data.yaml").rename(root / "pets.yaml")
    write(root / "yolov5s.yaml", "nc: 2\ndepth_multiple: 0.33\n")
    return root


def yolo_with_photos_and_labels(root):
    write(root / "data.yaml", "".join(f"{split}: {split}/photos\n" for split in SCENES) + "names: [dog, cat]\n")
    return write_scenes(root, "{split}/photos/{stem}.jpg", "{split}/labels/{stem}.txt", yolo_rows)


def roboflow_darknet(root):
    for split in roboflow_scenes():
        write(root / split / "_darknet.labels", "dog\ncat")
    return write_scenes(root, "{split}/{stem}.jpg", "{split}/{stem}.txt", yolo_rows, roboflow_scenes())


def cvat_voc(root):
    def render(objects):
        attributes = "<attributes><attribute><name>rotation</name><value>0.0</value></attribute></attributes>"
        return voc_xml([voc_object(*item, extra=attributes) for item in objects])

    write(root / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:1,2,3::\ndog:4,5,6::\n")
    for number, (split, images) in enumerate(SCENES.items()):
        names = "".join(f"job{number}/{stem}\n" for stem in images)
        subset = {"train": "Train", "val": "Validation", "test": "Test"}[split]
        for task in ("Main", "Action", "Layout", "Segmentation"):
            write(root / f"ImageSets/{task}/{subset}.txt", names)
        job = {f"job{number}": images}
        write_scenes(root, "JPEGImages/{split}/{stem}.PNG", "Annotations/{split}/{stem}.xml", render, job)
        write_scenes(root, "SegmentationClass/{split}/{stem}.png", scenes=job)
    return root


def cvat_coco(root):
    for split, images in SCENES.items():
        write_json(root / f"annotations/instances_{split.title()}.json", coco_document(images))
        write_scenes(root, "images/{split}/{stem}.jpg", scenes={split.title(): images})
    return root


def cvat_darknet(root):
    write(root / "obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n")
    write(root / "obj.names", "dog\ncat\n")
    for split, images in SCENES.items():
        write(root / f"{split}.txt", "".join(f"data/obj_{split}_data/{stem}.jpg\n" for stem in images))
    return write_scenes(root, "obj_{split}_data/{stem}.jpg", "obj_{split}_data/{stem}.txt", yolo_rows)


def cvat_ultralytics(root):
    write_yolo(root)
    write(
        root / "data.yaml",
        "names:\n  1: cat\n  0: dog\npath: .\nTrain: train.txt\nValidation: val.txt\nTest: test.txt\n",
    )
    for split, images in SCENES.items():
        write(root / f"{split}.txt", "".join(f"data/images/{split}/{stem}.jpg\n" for stem in images))
    return root


def labelimg_yolo(root):
    for (split, images), names in zip(SCENES.items(), [("dog", "cat"), ("cat", "dog"), ("cat",)], strict=True):
        write(root / split / "classes.txt", "\n".join(names))
        write_scenes(
            root, "{split}/{stem}.jpg", "{split}/{stem}.txt", lambda o, n=names: yolo_rows(o, n), {split: images}
        )
    return root


def sibling_folders(root):
    return write_scenes(root, "{split}/photos/{stem}.JPG", "{split}/boxes/{stem}.XML")


def mirrored_folders(root):
    return write_scenes(root, "photos/{split}/{stem}.jpg", "boxes/{split}/{stem}.jpg.xml")


def yolo_from_another_machine(root):
    write_yolo(root)
    sources = "train: C:\\sets\\pets\\images\\train\nval: /content/pets/images/val/\ntest: [images/test]\n"
    write(root / "data.yaml", f"path: ../datasets/pets\n{sources}names: [dog, cat]\n")
    return root


def yolo_project(root):
    (write_yolo(root / "pets") / "data.yaml").unlink()
    write(root / "configs/pets.yaml", "train: pets/images/train\nval: pets/images/val\nnames: [dog, cat]\n")
    return root


def yolo_project_from_another_machine(root):
    (write_yolo(root / "pets") / "data.yaml").unlink()
    write(root / "data.yaml", "path: /content/project/pets\ntrain: images/train\nval: images/val\nnames: [dog, cat]\n")
    return root


def class_folders_named_like_splits(root):
    for split, name in {"train": "test_tube", "val": "valid_ticket", "test": "train"}.items():
        write_scenes(root / split, "{split}/{stem}.jpg", "{split}/{stem}.xml", scenes={name: SCENES[split]})
    return root


def trainval_folder(root):
    for split, folder in {"train": "trainval/train", "val": "trainval/val", "test": "test"}.items():
        write_scenes(root, "{split}/{stem}.jpg", "{split}/{stem}.xml", scenes={folder: SCENES[split]})
    return root


def val_inside_train(root):
    for split, folder in {"train": "train", "val": "train/val", "test": "test"}.items():
        write_scenes(root, "{split}/{stem}.jpg", "{split}/{stem}.xml", scenes={folder: SCENES[split]})
    return root


def cvat_voc_per_split(root):
    for split, images in SCENES.items():
        write(root / split / "ImageSets/Main/default.txt", "\n".join(images))
    return write_scenes(root, "{split}/JPEGImages/{stem}.jpg", "{split}/Annotations/{stem}.xml")


def cvat_darknet_per_split(root):
    for split, images in SCENES.items():
        write(root / split / "obj.names", "dog\ncat\n")
        write(root / split / "train.txt", "".join(f"data/obj_train_data/{stem}.jpg\n" for stem in images))
    return write_scenes(root, "{split}/obj_train_data/{stem}.jpg", "{split}/obj_train_data/{stem}.txt", yolo_rows)


def unpacked_archive(root):
    write_pascal_voc(root / "my test set")
    write(root / "__MACOSX/my test set/Annotations/._train-a.xml", b"\0\5")
    write(root / "my test set/JPEGImages/._train-a.jpg", b"\0\5")
    return root


def linked_folders(root):
    write_pascal_voc(root)
    shutil.move(root / "JPEGImages", root.parent / "elsewhere")
    (root / "JPEGImages").symlink_to(root.parent / "elsewhere")
    (root / "Annotations/loop").symlink_to(root)
    return root


EXPORTS = [
    *LAYOUT_WRITERS,
    *(roboflow_voc, roboflow_coco, roboflow_yolo, roboflow_darknet),
    *(older_roboflow_yolo, yolo_with_val_for_valid, yolo_beside_a_network_configuration, yolo_with_photos_and_labels),
    *(cvat_voc, cvat_coco, cvat_darknet, cvat_ultralytics, labelimg_yolo),
    *(sibling_folders, mirrored_folders, yolo_from_another_machine, unpacked_archive, linked_folders),
    *(yolo_project, yolo_project_from_another_machine, class_folders_named_like_splits, trainval_folder),
    *(val_inside_train, cvat_voc_per_split, cvat_darknet_per_split),
]


@pytest.mark.parametrize("export", EXPORTS)
def test_every_layout_gives_the_same_records(tmp_path, export):
    dataset = read_dataset(export(tmp_path / "données [1] 犬"))
    assert scenes_of(dataset) == SCENES
    assert sorted(dataset.classes) == ["cat", "dog"]
    assert dataset.problems == ()
    assert {(record.width, record.height) for split in dataset.splits.values() for record in split} == {(WIDTH, HEIGHT)}
    assert len({record.path for split in dataset.splits.values() for record in split}) == 5


def label_studio_voc(root):
    write_scenes(root, "images/{stem}.jpg", "Annotations/{stem}.xml", scenes={"": SCENES["train"]})


def label_studio_yolo(root):
    write(root / "classes.txt", "dog\ncat\n")
    write_json(root / "notes.json", {"categories": [{"id": 0, "name": "dog"}, {"id": 1, "name": "cat"}], "info": {}})
    write_scenes(root, "images/{stem}.jpg", "labels/{stem}.txt", yolo_rows, {"": SCENES["train"]})


def label_studio_coco(file_name):
    def export(root):
        write_json(root / "result.json", coco_document(SCENES["train"], file_name, ids=(("cat", 0), ("dog", 1))))
        write_scenes(root, "images/{stem}.jpg", scenes={"": SCENES["train"]})

    return export


def labelimg_voc(root):
    write_scenes(root, "{stem}.jpg", "{stem}.xml", scenes={"": SCENES["train"]})


@pytest.mark.parametrize(
    "export",
    [
        *(label_studio_voc, label_studio_yolo, labelimg_voc),
        *map(label_studio_coco, ["images/{}.jpg", "images\\1/{}.jpg", "../../label-studio/media/upload/1/{}.jpg"]),
    ],
)
def test_exports_without_splits(tmp_path, export):
    export(tmp_path)
    dataset = read_dataset(tmp_path)
    assert scenes_of(dataset) == {"all": SCENES["train"]}
    assert dataset.problems == ()


@pytest.mark.parametrize("layout", [*LAYOUT_WRITERS, cvat_darknet, cvat_ultralytics])
def test_bom_crlf_and_blank_lines_change_nothing(tmp_path, layout):
    for file in layout(tmp_path).rglob("*"):
        if file.is_file() and file.suffix != ".jpg":
            declaration = b'<?xml version="1.0"?>' if file.suffix == ".xml" else b""
            file.write_bytes(codecs.BOM_UTF8 + b"\r\n" + declaration + file.read_bytes().replace(b"\n", b" \r\n\r\n"))
    dataset = read_dataset(tmp_path)
    assert (scenes_of(dataset), dataset.problems) == (SCENES, ())


def test_one_file_selects_its_set(tmp_path):
    assert scenes_of(read_dataset(write_yolo(tmp_path / "yolo") / "data.yaml")) == SCENES
    json_file = write_coco(tmp_path / "coco") / "annotations/instances_val2017.json"
    assert scenes_of(read_dataset(json_file)) == {"val": SCENES["val"]}


def test_an_orphan_does_not_adopt_a_namesake_in_another_split(tmp_path):
    write_yolo(tmp_path)
    (tmp_path / "images/train/a.jpg").unlink()
    (tmp_path / "labels/val/a.txt").unlink()
    for _ in ("with the YAML file", "without it"):
        dataset = read_dataset(tmp_path)
        assert scenes_of(dataset)["val"] == {"a": []}
        assert "labels/train/a.txt: has no image of the same name; skipped" in causes(dataset)
        (tmp_path / "data.yaml").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("files", "path", "cause"),
    [
        ([], "missing", "does not exist"),
        ([], "", "has no images"),
        (["set.zip"], "set.zip", "unpack an archive first"),
        (["a.jpg", "annotations.xml"], "", "no Pascal VOC XML, COCO JSON, YOLO text"),
    ],
)
def test_paths_that_hold_no_data_set(tmp_path, files, path, cause):
    for file in files:
        write(tmp_path / file, "")
    with pytest.raises(DatasetError, match=cause):
        read_dataset(tmp_path / path)


@pytest.mark.parametrize(
    ("name", "images", "boxes", "difficult", "reported"),
    [
        ("bccd", {"train": 205, "val": 87, "test": 72}, 4886, 0, ["BloodImage_00338.xml", "BloodImage_00343.xml"]),
        ("fruit", {"train": 240, "test": 60}, 582, 0, []),
        ("voc2012_100", {"all": 100}, 273, 38, []),
    ],
)
def test_public_sets_have_their_published_totals(real_data, name, images, boxes, difficult, reported):
    dataset = read_dataset(real_data / name)
    assert {name: len(split) for name, split in dataset.splits.items()} == images
    assert sum(len(split.boxes) for split in dataset.splits.values()) == boxes
    assert sum(split.ignore.sum() for split in dataset.splits.values()) == difficult
    assert sorted(problem.file.rpartition("/")[2] for problem in dataset.problems) == reported
