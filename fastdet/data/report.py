"""A data set's classes, counts and problems, as `fastdet check` shows them."""

import os
from dataclasses import dataclass, field
from typing import Any

from fastdet.data.layouts import read_dataset
from fastdet.data.problems import DatasetError, Problem
from fastdet.data.records import Split
from fastdet.data.splits import LabelledImages


@dataclass(frozen=True)
class DatasetReport:
    """What `check_dataset` found. `str(report)` is the text for people, `to_json()` the same for programs."""

    dataset: LabelledImages | None  # None if it has errors
    problems: tuple[Problem, ...]
    note: str | None = field(default=None)  # says so when validation images are held out

    @property
    def trainable(self) -> bool:
        return not any(problem.fatal for problem in self.problems)

    def to_json(self) -> dict[str, Any]:
        splits = self.dataset.splits if self.dataset else {}
        return {
            "classes": list(self.dataset.classes if self.dataset else ()),
            "splits": {name: _counts(split) for name, split in splits.items()},
            "problems": [str(problem) for problem in self.problems],
        }

    def __str__(self) -> str:
        return str(self.to_json())


def check_dataset(path: str | os.PathLike[str], *, train_split: str | None = None, seed: int = 0) -> DatasetReport:
    """Read a data set and report on it. Broken files are listed in the report instead of raised."""
    try:
        dataset = read_dataset(path, train_split=train_split, seed=seed)
    except DatasetError as error:
        return DatasetReport(None, error.problems)
    return DatasetReport(dataset, dataset.problems, dataset.for_training()[2])


def _counts(split: Split) -> dict[str, Any]:
    return {"images": len(split), "boxes": len(split.boxes)}
