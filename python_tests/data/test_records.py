import sys
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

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
    with pytest.raises(FastdetError, match=r"\['dog'\], which are not among \['cat'\], in .*train/a\.jpg$"):
        split.with_classes(["cat"])


def private_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory accounts")
def test_a_forked_worker_does_not_copy_the_records(split):
    large = split.subset([0] * 400_000)

    def growth_while_reading(_):
        before = private_bytes()
        # Every 20th record is enough to touch every page of every column.
        return sum(len(large[index].boxes) for index in range(0, len(large), 20)), private_bytes() - before

    [(boxes, growth)] = DataLoader([0], num_workers=1, collate_fn=growth_while_reading, multiprocessing_context="fork")
    assert boxes == 40_000
    assert growth < large.boxes.nbytes / 4


def test_class_names_from_yaml(tmp_path):
    assert read_class_names(write(tmp_path / "a.yaml", "classes:\n- dog\n- no\n- 1.50\n")) == ("dog", "no", "1.50")
    for content, cause in [
        ("names: [a]", "must be a list"),
        ("classes: [dog, ' dog']", "twice"),
        ("classes: [[a]]", "entry"),
    ]:
        with pytest.raises(FastdetError, match=cause):
            read_class_names(write(tmp_path / "a.yaml", content))
