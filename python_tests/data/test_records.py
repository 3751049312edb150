import numpy as np
import pytest

from fastdet.data import read_class_names, read_dataset
from fastdet.errors import FastdetError

from .writers import (
    CAT,
    DOG,
    objects_of,
    write,
    write_yolo,
)


@pytest.fixture
def split(tmp_path):
    return read_dataset(write_yolo(tmp_path)).splits["train"]


def test_a_split_is_a_sequence(split):
    assert [record.path.stem for record in (split[-1], *split[::-1], *split[5:])] == ["empty", "empty", "b", "a"]
    assert [objects_of(record, split.classes) for record in split.subset([1, 2, 0, 1])] == [
        [CAT],
        [],
        [DOG, CAT],
        [CAT],
    ]
    assert (split[0].boxes.dtype, split[0].labels.dtype, split[2].boxes.shape) == (np.float32, np.int64, (0, 4))
    with pytest.raises(IndexError):
        split[3]


def test_columns(split):
    assert split.image_indices.tolist() == [0, 0, 1]
    assert split.normalized_boxes.tolist() == [[0.125, 0.125, 0.375, 0.625], [0.5, 0.25, 1, 1], [0.5, 0.25, 1, 1]]


def test_changing_a_record_leaves_the_split_alone(split):
    split[0].boxes[:] = 0
    assert objects_of(split[0], split.classes) == [DOG, CAT]


def test_classes_map_by_name(split):
    assert split.with_classes(["bird", "CAT", "Dog"]).labels.tolist() == [2, 1, 1]
    assert split[1:].with_classes(["cat"]).labels.tolist() == [0]
    with pytest.raises(FastdetError, match=r"\['dog'\], which are not among"):
        split.with_classes(["cat"])


def test_class_names_from_yaml(tmp_path):
    assert read_class_names(write(tmp_path / "a.yaml", "classes:\n- dog\n- no\n- 1.50\n")) == ("dog", "no", "1.50")
    for content, cause in [
        ("names: [a]", "must be a list"),
        ("classes: [Dog, dog]", "twice"),
        ("classes: [[a]]", "entry"),
    ]:
        with pytest.raises(FastdetError, match=cause):
            read_class_names(write(tmp_path / "a.yaml", content))
