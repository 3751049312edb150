import pytest

from fastdet.data import read_dataset
from fastdet.data.splits.names import mentioned_split
from fastdet.errors import FastdetError

from .writers import (
    CAT,
    DOG,
    causes,
    coco_document,
    scenes_of,
    write,
    write_image,
    write_json,
    write_scenes,
)


@pytest.fixture
def read(tmp_path):
    scenes = {"": {str(number): [DOG] for number in range(30)}}
    write_scenes(tmp_path, "JPEGImages/{stem}.jpg", "Annotations/{stem}.xml", scenes=scenes)

    def read_with_lists(lists, **options):
        for name, numbers in lists.items():
            write(tmp_path / f"ImageSets/Main/{name}.txt", "\n".join(map(str, numbers)))
        return read_dataset(tmp_path, **options)

    return read_with_lists


def numbers(split):
    return {int(record.path.stem) for record in split}


@pytest.mark.parametrize(
    ("lists", "options", "train"),
    [
        ({"train": range(5), "trainval": range(25)}, {}, range(5)),
        ({"trainval": range(25)}, {}, range(20)),
        ({}, {}, range(20)),
        ({"default": range(3)}, {}, range(20)),
        ({"train": range(30)}, {}, range(20)),
        ({"all": range(0, 30, 2)}, {"train_split": "all"}, range(0, 20, 2)),
        ({"train": range(5), "clean": range(3)}, {"train_split": "clean"}, range(3)),
    ],
)
def test_which_images_train(read, lists, options, train):
    found_train, val, note = read({**lists, "valid": range(20, 25), "test": range(25, 30)}, **options).for_training()
    assert (numbers(found_train), numbers(val), note) == (set(train), set(range(20, 25)), None)


@pytest.mark.parametrize(
    ("lists", "options"),
    [
        ({"train": range(20)}, {}),
        ({}, {}),
        ({"train": range(20), "val": range(20)}, {}),
        ({"train": range(10), "val": range(10, 20), "trainval": range(20)}, {"train_split": "trainval"}),
    ],
)
def test_validation_is_held_out_of_training_and_never_test(read, lists, options):
    dataset = read({**lists, "test": range(20, 30)}, **options)
    train, val, note = dataset.for_training()
    assert numbers(dataset.split("val")) == numbers(val)
    assert (len(train), len(val), numbers(train) | numbers(val)) == (18, 2, set(range(20)))
    assert "2 of 20 training images are held out" in note


def test_the_held_out_part_follows_the_seed_and_is_the_val_split(read):
    first, again, other = (numbers(read({}, seed=seed).for_training()[1]) for seed in (1, 1, 2))
    assert first == again == numbers(read({}, seed=1).split("validation")) != other


def test_trainval_is_not_counted_twice_but_can_be_asked_for(read):
    dataset = read({"train": range(10), "val": range(10, 30), "trainval": range(30)})
    assert (list(dataset.splits), len(dataset.split("trainval"))) == (["train", "val"], 30)


def test_overlaps_and_stale_entries_are_reported(read):
    dataset = read({"train": range(30), "test": range(28, 32), "val": [29], "extra": []})
    assert "1 image of `test` is also in `val`" in causes(dataset)
    assert "extra.txt: lists no images" in causes(dataset)
    assert "2 images of `train` are also in `test`" in causes(dataset)
    assert "test.txt:3: no annotated image matches '30' and 1 more" in causes(dataset)


def test_unknown_and_unusable_splits(read):
    with pytest.raises(FastdetError, match="no split named 'tset'; it has all"):
        read({}).split("tset")
    with pytest.raises(FastdetError, match="no split named 'big'"):
        read({}, train_split="big")
    with pytest.raises(FastdetError, match="outside `test`"):
        read({"test": range(30)}).for_training()


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("Validation", "val"),
        ("instances_train2017", "train"),
        ("fruitTest", "test"),
        ("train_val", "trainval"),
        ("contest", None),
        ("train_test_split", None),
        ("valves", None),
    ],
)
def test_split_names(name, split):
    assert mentioned_split(name) == split


def test_test_images_never_validate_even_if_val_lists_them(read):
    _, val, note = read({"train": range(20), "val": range(20, 27), "test": range(25, 30)}).for_training()
    assert (numbers(val), note) == (set(range(20, 25)), None)
    train, val, note = read({"val": range(25, 30)}).for_training()
    assert (len(val), numbers(train) | numbers(val)) == (2, set(range(20)))
    assert "the `val` images are `test` images" in note


def test_holding_out_leaves_each_class_an_image(tmp_path):
    scenes = {"": {"0": [CAT], "1": [DOG], "2": [DOG], "3": []}}
    write_scenes(tmp_path, "{stem}.jpg", "{stem}.xml", scenes=scenes)
    held_out = [numbers(read_dataset(tmp_path, seed=seed).for_training()[1]) for seed in range(20)]
    assert set().union(*held_out) == {1, 2, 3}


def test_a_year_with_only_trainval_trains_beside_one_with_train(tmp_path):
    years = {"2007": {"trainval": "123", "val": "3"}, "2012": {"train": "4", "val": "5", "trainval": "456"}}
    for year, lists in years.items():
        scenes = {year: {number: [DOG] for number in lists["trainval"]}}
        write_scenes(tmp_path, "VOC{split}/JPEGImages/{stem}.jpg", "VOC{split}/Annotations/{stem}.xml", scenes=scenes)
        for name, members in lists.items():
            write(tmp_path / f"VOC{year}/ImageSets/Main/{name}.txt", "\n".join(members))
    train, val, _ = read_dataset(tmp_path).for_training()
    assert (numbers(train), numbers(val)) == ({1, 2, 4}, {3, 5})


def test_one_image_can_be_overfitted(read):
    train, val, note = read({"train": [7]}).for_training()
    assert numbers(train) == numbers(val) == {7}
    assert "says nothing of new images" in note


def write_folders(root, *folders):
    return write_scenes(
        root, "{split}/{stem}.jpg", "{split}/{stem}.xml", scenes={name: {"a": [DOG]} for name in folders}
    )


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        (["beaker", "flask", "test_tube"], {"all": 3}),
        (["valid_ticket", "expired_ticket", "toy_train"], {"all": 3}),
        (["test_tube", "test_strip"], {"all": 2}),
        (["fruit_train", "fruit_test"], {"train": 1, "test": 1}),
        (["training_set", "val_images", "Test"], {"train": 1, "val": 1, "test": 1}),
        (["train/train", "train/test_tube", "val/train", "val/test_tube"], {"train": 2, "val": 2}),
        (["images", "test"], {"train": 1, "test": 1}),
        (["test_data"], {"all": 1}),
        (["trainset", "testset"], {"train": 1, "test": 1}),
        (["train", "train_augmented", "valid"], {"train": 2, "val": 1}),
        (["day_train", "night_train", "day_test"], {"train": 2, "test": 1}),
    ],
)
def test_a_folder_is_a_split_only_beside_other_splits(tmp_path, folders, sizes):
    dataset = read_dataset(write_folders(tmp_path, *folders))
    assert ({name: len(split) for name, split in dataset.splits.items()}, dataset.problems) == (sizes, ())


@pytest.mark.parametrize(
    ("folders", "doubtful"),
    [
        (["bus", "car", "train"], "train"),
        (["vehicles/train", "animals/cat"], "vehicles/train"),
        (["lab/beaker", "lab/flask", "covid/test"], "covid/test"),
        (["photos", "test_photos"], "test_photos"),
        (["test_tube", "train_car"], "test_tube"),
        (["train/blood", "train/test", "val"], "train/test"),
    ],
)
def test_a_folder_that_could_be_a_split_or_a_class_is_refused_unless_lists_decide(tmp_path, folders, doubtful):
    with pytest.raises(FastdetError, match=f"/{doubtful}: could be the `[a-z]+` split"):
        read_dataset(write_folders(tmp_path, *folders))
    write(tmp_path / "train.txt", "".join(f"{folder}/a.jpg\n" for folder in folders))
    assert len(read_dataset(tmp_path).splits["train"]) == len(folders)


def test_label_files_named_after_classes_are_no_splits(tmp_path):
    for name in ("beaker", "test_tube"):
        write_image(tmp_path / f"{name}.jpg")
        write_json(tmp_path / f"{name}_boxes.json", coco_document({name: [DOG]}))
    assert list(read_dataset(tmp_path).splits) == ["all"]


def test_the_folders_of_the_label_files_split_one_folder_of_images(tmp_path):
    scenes = {"train": {"a": [DOG]}, "val": {"b": [CAT]}}
    write_scenes(tmp_path, "images/{stem}.jpg", "labels/{split}/{stem}.xml", scenes=scenes)
    assert scenes_of(read_dataset(tmp_path)) == scenes


@pytest.mark.parametrize("missing", ["3 (1)", "3 (1).jpg", "3 1", "3 copy", "3.png"])
def test_a_list_names_its_images_exactly(read, missing):
    dataset = read({"train": range(20), "val": [20, missing]})
    assert numbers(dataset.splits["val"]) == {20}
    assert f"val.txt:2: no annotated image matches '{missing}'" in causes(dataset)


@pytest.mark.parametrize(
    "line", ["labels/{}.txt", "{}.json", "{} 1", "{} 12 1 7", "JPEGImages/{0}.jpg Annotations/{0}.xml", '"{}.jpg"']
)
def test_a_list_may_name_label_files_or_have_further_columns(read, line):
    assert numbers(read({"train": range(20), "val": map(line.format, (20, 21))}).splits["val"]) == {20, 21}


def test_a_folders_name_adds_nothing_to_what_a_list_picks_from_it(tmp_path):
    write_image(write_folders(tmp_path, "train", "val") / "train/b.jpg")
    write(tmp_path / "train/b.xml", (tmp_path / "train/a.xml").read_bytes())
    dataset = read_dataset(write(tmp_path / "train.txt", "train/b.jpg").parent)
    assert scenes_of(dataset) == {"train": {"b": [DOG]}, "val": {"a": [DOG]}}
    assert "train/a.jpg: is in no split" in causes(dataset)


def test_lists_per_class_are_the_split_when_there_are_no_others(read):
    lists = {}
    for name, flag in {"dog": 1, "test_tube": -1}.items():
        lists[f"{name}_train"] = [f"{number}.jpg {flag}" for number in range(24)]
        lists[f"{name}_val"] = [f"{number}.jpg {flag}" for number in range(24, 30)]
    dataset = read(lists)
    assert ({name: len(split) for name, split in dataset.splits.items()}, dataset.problems) == (
        {"train": 24, "val": 6},
        (),
    )
    assert list(read({"default": range(30)}).splits) == ["default"]


@pytest.mark.parametrize("name", ["{}_list.txt", "{}list.txt", "autosplit_{}.txt", "lists/fruit_{}.txt"])
@pytest.mark.parametrize("line", ["{}", "./images/{}.jpg", "images/{0}.jpg labels/{0}.xml"])
def test_lists_with_longer_names_are_the_split(tmp_path, name, line):
    scenes = {"train": {"a": [DOG], "b": [CAT]}, "test": {"c": [DOG]}}
    write_scenes(tmp_path, "images/{stem}.jpg", "labels/{stem}.xml", scenes=scenes)
    for split, images in scenes.items():
        write(tmp_path / name.format(split), "\n".join(map(line.format, images)))
        write(tmp_path / f"{split}_log.txt", "epoch 1\n".encode("utf-16" if split == "test" else "utf-8"))
    dataset = read_dataset(tmp_path)
    assert (scenes_of(dataset), dataset.problems) == (scenes, ())


def test_a_further_training_file_trains(tmp_path):
    for name in ("train", "train_night", "val"):
        write_image(tmp_path / f"{name}_1.jpg")
        write_json(tmp_path / f"{name}.json", coco_document({f"{name}_1": [DOG]}))
    assert {name: len(split) for name, split in read_dataset(tmp_path).splits.items()} == {"train": 2, "val": 1}


def test_a_csv_column_declares_the_splits(tmp_path):
    def read(*rows):
        lines = (f"{write_image(tmp_path / name).name},dog,{x},4,24,20,{own}" for name, x, own in rows)
        return read_dataset(write(tmp_path / "boxes.csv", "\n".join(["image,label,xmin,ymin,xmax,ymax,Set", *lines])))

    dataset = read(("a.jpg", 8, "TRAIN"), ("b.jpg", 8, "validation"), ("c.jpg", 8, "test"))
    assert scenes_of(dataset) == {"train": {"a": [DOG]}, "val": {"b": [DOG]}, "test": {"c": [DOG]}}
    assert list(read(("a.jpg", 8, "spades"), ("a.jpg", 9, "hearts")).splits) == ["all"]
    with pytest.raises(FastdetError, match=r"puts 'a\.jpg' in both 'test' and 'train'"):
        read(("a.jpg", 8, "train"), ("a.jpg", 9, "test"))
