import json
import shutil

import numpy as np
import pytest
from pycocotools import mask as masks
from pycocotools.coco import COCO

from fastdet.data import DatasetError, read_dataset

from .writers import (
    CAT,
    DOG,
    SCENES,
    causes,
    coco_document,
    scenes_of,
    write,
    write_coco,
    write_image,
    write_json,
    write_scenes,
)


@pytest.fixture
def document():
    return coco_document(SCENES["train"])


@pytest.fixture
def read(tmp_path):
    write_scenes(tmp_path, "images/{stem}.jpg", scenes={"": SCENES["train"]})
    return lambda document: read_dataset(write_json(tmp_path / "labels.json", document).parent)


def test_original_ids_come_back(read, document):
    split = read(document).splits["all"]
    assert (split.classes, split.category_ids) == (("dog", "cat"), (3, 17))
    assert [record.image_id for record in split] == [0, 10, 20]
    assert split.with_classes(["Cat", "bird", "dog"]).category_ids == (17, None, 3)


def test_splits_may_number_their_classes_differently(tmp_path):
    write_coco(tmp_path)
    write_json(
        tmp_path / "annotations/instances_val2017.json", coco_document(SCENES["val"], ids=(("cat", 3), ("dog", 0)))
    )
    dataset = read_dataset(tmp_path)
    assert scenes_of(dataset) == SCENES
    assert [split.category_ids for split in dataset.splits.values()] == [(3, 17), (0, 3), (3, 17)]


def test_only_unused_parents_are_not_classes(read, document):
    document["categories"] = [
        {"id": 0, "name": "dog", "supercategory": "none"},
        {"id": 1, "name": "pet"},
        {"id": 3, "name": "dog", "supercategory": "dog"},
        {"id": 17, "name": "cat", "supercategory": "pet"},
        {"id": 18, "name": "bird", "supercategory": "bird"},
    ]
    split = read(document).splits["all"]
    assert (split.classes, split.category_ids) == (("dog", "cat", "bird"), (3, 17, 18))


def test_crowds_and_areas(read, document):
    document["annotations"][0] |= {"iscrowd": 1, "area": 100.5, "segmentation": {"counts": "ab", "size": [1, 2]}}
    document["annotations"][1] |= {"iscrowd": None, "area": 0}
    document["annotations"][2] |= {"iscrowd": 0, "ignore": 1}
    split = read(document).splits["all"]
    assert split.crowd.tolist() == [True, False, False]
    assert split.ignore.tolist() == [True, False, True]
    assert split.area.tolist() == [100.5, 768, 768]


def test_numbers_written_as_text_and_ids_that_are_text(read, document):
    document["images"][0] |= {"id": "first", "width": "64", "height": None}
    for annotation in document["annotations"]:
        annotation["image_id"] = "first" if annotation["image_id"] == 0 else "10"
        annotation |= {
            "category_id": str(annotation["category_id"]),
            "bbox": list(map(str, annotation["bbox"])),
            "iscrowd": "0",
        }
    dataset = read(document)
    assert scenes_of(dataset) == {"all": SCENES["train"]}
    assert dataset.splits["all"][0].image_id == "first"


def test_what_is_skipped_is_reported(read, document):
    document["annotations"][0]["bbox"] = [8, 4, -2, 10]
    document["annotations"][1]["image_id"] = 99
    dataset = read(document)
    assert scenes_of(dataset) == {"all": {"a": [], "b": [CAT], "empty": []}}
    assert "of image 0 is empty or inverted" in causes(dataset)
    assert "of image 99, which `images` does not list" in causes(dataset)


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("annotations", {"category_id": 5}, "unknown class 5"),
        ("annotations", {"bbox": [1, 2, 3]}, r"`annotations\[0\]` has a `bbox` of 3 numbers"),
        ("annotations", {"bbox": [1, 2, float("nan"), 4]}, r"labels\.json:\d+: is broken COCO JSON"),
        ("images", {"file_name": "gone.jpg"}, r"its image 'gone\.jpg' is not under"),
        ("images", {"id": 10}, "2 images have the id '10'"),
        ("categories", {"id": 17}, "2 categories have the id '17'"),
    ],
)
def test_broken_files_name_their_cause(read, document, section, change, cause):
    document[section][0] |= change
    with pytest.raises(DatasetError, match=cause):
        read(document)


def test_boxes_in_fractions_are_refused(read, document):
    for annotation in document["annotations"]:
        annotation["bbox"] = [0.1, 0.2, 0.3, 0.4]
    with pytest.raises(DatasetError, match="pixels are needed"):
        read(document)


def test_deep_nesting_is_refused(tmp_path):
    write(write_coco(tmp_path) / "annotations/instances_val2017.json", '{"info":' + "[" * 1_000_000)
    with pytest.raises(DatasetError, match="nested too deeply"):
        read_dataset(tmp_path)


def test_a_missing_image_is_not_replaced_by_another_splits_namesake(tmp_path):
    (write_coco(tmp_path) / "train2017/a.jpg").unlink()
    with pytest.raises(DatasetError, match=r"its image 'a\.jpg' is not under"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(("other_image", "cause"), [("day2/b.jpg", "is not under"), ("day1/b.jpg", "only one of")])
def test_a_missing_image_is_not_replaced_by_another_folders_namesake(tmp_path, other_image, cause):
    write_image(tmp_path / "day1/a.jpg")
    write_image(tmp_path / other_image)
    write_json(tmp_path / "labels.json", coco_document({"day1/a": [DOG], "day2/a": [CAT]}))
    with pytest.raises(DatasetError, match=cause):
        read_dataset(tmp_path)


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_official_download_with_one_splits_images_left_out(tmp_path, split):
    shutil.rmtree(write_coco(tmp_path) / f"{split}2017")
    write_json(tmp_path / "annotations/captions_train2017.json", {"images": [], "annotations": [{"caption": "x"}]})
    write_json(tmp_path / "annotations/person_keypoints_train2017.json", coco_document(SCENES["train"]))
    dataset = read_dataset(tmp_path)
    assert scenes_of(dataset) == {name: images for name, images in SCENES.items() if name != split}
    assert f"instances_{split}2017.json: none of its images" in causes(dataset)


def test_a_file_of_everything_beside_the_splits_adds_nothing(tmp_path):
    write_scenes(tmp_path, "images/{stem}.jpg", scenes={"": SCENES["train"]})
    for name, stems in {"all": ["a", "b", "empty"], "train": ["a", "empty"], "valid": ["b"]}.items():
        write_json(tmp_path / f"{name}.json", coco_document({stem: SCENES["train"][stem] for stem in stems}))
    assert scenes_of(read_dataset(tmp_path)) == {"train": {"a": [DOG, CAT], "empty": []}, "val": {"b": [CAT]}}


def test_real_annotations_agree_with_pycocotools(tmp_path, real_data):
    source = real_data / "eval_coco/instances_val2014_100.json"
    for image in json.loads(source.read_text())["images"]:
        write_image(tmp_path / "val2014" / image["file_name"], np.zeros((image["height"], image["width"]), np.uint8))
    write(tmp_path / "annotations/instances_val2014.json", source.read_bytes())
    split, oracle = read_dataset(tmp_path).splits["val"], COCO(source)
    assert (len(split), list(split.category_ids)) == (100, sorted(oracle.getCatIds()))
    for record in split:
        expected = oracle.imgToAnns[record.image_id]
        assert [split.category_ids[label] for label in record.labels] == [item["category_id"] for item in expected]
        assert record.crowd.tolist() == [bool(item["iscrowd"]) for item in expected]
        np.testing.assert_allclose(record.area, [item["area"] for item in expected], rtol=1e-6)
        corners = [(x, y, x + w, y + h) for x, y, w, h in (item["bbox"] for item in expected)]
        np.testing.assert_allclose(record.boxes, np.reshape(corners, (-1, 4)), atol=0.011)


@pytest.mark.parametrize("folder", ["masks", "found", "images/previews"])
def test_pictures_with_the_images_names_are_passed_over(read, document, tmp_path, folder):
    write_scenes(tmp_path, folder + "/{stem}.jpg", scenes={"": SCENES["train"]})
    assert {record.path.parent for record in read(document).splits["all"]} == {tmp_path / "images"}


def test_a_summary_beside_the_annotations_is_not_broken_coco(tmp_path):
    write_json(write_coco(tmp_path) / "summary.json", {"images": 5, "annotations": 6})
    assert scenes_of(read_dataset(tmp_path)) == SCENES
    write_json(tmp_path / "annotations/instances_val2017.json", {"images": 5, "annotations": 6})
    with pytest.raises(DatasetError, match="broken COCO JSON"):
        read_dataset(tmp_path)


def test_a_split_folder_outranks_the_name_of_the_file_in_it(tmp_path):
    for split in ("train", "test"):
        write_scenes(tmp_path / split, "images/{stem}.jpg", scenes={"": SCENES[split]})
        write_json(tmp_path / split / "annotations/instances_Train.json", coco_document(SCENES[split]))
    sizes = {name: len(split) for name, split in read_dataset(tmp_path).splits.items()}
    assert sizes == {"train": len(SCENES["train"]), "test": len(SCENES["test"])}


@pytest.mark.parametrize("bbox", [{}, {"bbox": []}, {"bbox": None}, {"bbox": [0, 0, 0, 0]}])
@pytest.mark.parametrize("polygons", [[[8, 9, 12, 4, 10, 12], [20, 15, 24, 15, 22, 20]], [8, 4, 24, 4, 24, 20]])
def test_polygons_give_the_box_that_is_missing(read, document, bbox, polygons):
    del document["annotations"][0]["bbox"]
    document["annotations"][0] |= {"segmentation": polygons, **bbox}
    assert scenes_of(read(document)) == {"all": SCENES["train"]}


def test_masks_give_the_box_that_pycocotools_gives(read):
    rng, expected = np.random.default_rng(0), []
    document = coco_document({"a": [DOG] * 30})
    for annotation in document["annotations"]:
        pixels, (x, y) = np.zeros((32, 64), np.uint8, order="F"), rng.integers(-8, 24, 2).clip(0)
        pixels[y : y + rng.integers(4, 40), x : x + rng.integers(4, 70)] = 1
        pixels &= rng.random(pixels.shape) < 0.8
        packed = masks.encode(pixels)
        annotation |= {"bbox": [], "segmentation": {"size": [32, 64], "counts": packed["counts"].decode()}}
        x, y, width, height = masks.toBbox(packed)
        expected.append((x, y, x + width, y + height))
    assert list(map(tuple, read(document).splits["all"].boxes.tolist())) == list(dict.fromkeys(expected))


@pytest.mark.parametrize(("flag", "cause"), [("iscrowd", r"each is a crowd \(`iscrowd`\)"), ("ignore", "`ignore`")])
def test_a_set_of_only_crowds_names_the_cause(read, document, flag, cause):
    for annotation in document["annotations"]:
        annotation[flag] = 1
    with pytest.raises(DatasetError, match=f"has no boxes to train on: .*{cause}"):
        read(document).for_training()


@pytest.mark.parametrize("name", ["val.json", "annotations/instances_val2017_results.json"])
@pytest.mark.parametrize("rows", [[], [{"image_id": 0, "category_id": 3, "bbox": [1, 2, 3, 4], "score": 0.5}]])
def test_a_detectors_results_are_no_labels(tmp_path, name, rows):
    write_json(write_coco(tmp_path) / name, rows)
    assert scenes_of(read_dataset(tmp_path)) == SCENES
