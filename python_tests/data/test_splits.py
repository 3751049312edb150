import pytest

from fastdet.data import read_dataset
from fastdet.data.splits.names import mentioned_split
from fastdet.errors import FastdetError

from .writers import (
    CAT,
    DOG,
    causes,
    write,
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
    assert "1 images of `test` are also in `val`" in causes(dataset)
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
