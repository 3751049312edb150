"""A data set's classes, counts and problems, as `fastdet check` shows them."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdet.data.problems import DatasetError, Problem, printable
from fastdet.data.reading import read_despite_errors
from fastdet.data.records import Split
from fastdet.data.splits.division import LabelledImages
from fastdet.data.totals import Totals
from fastdet.wording import counted


@dataclass(frozen=True)
class DatasetReport:
    """What `check_dataset` found. `str(report)` is the text for people, and `to_json()` the same for programs."""

    layout: str | None
    classes: tuple[str, ...]
    splits: dict[str, Split]
    problems: tuple[Problem, ...]  #: errors first
    dataset: LabelledImages | None  #: None if a file is broken
    totals: Totals | None
    note: str | None  #: says so when validation images are held out

    @property
    def trainable(self) -> bool:
        return not any(problem.fatal for problem in self.problems)

    def to_json(self) -> dict[str, Any]:
        return {
            "layout": self.layout,
            "classes": list(self.classes),
            "splits": {name: {"images": len(split), "boxes": len(split.boxes)} for name, split in self.splits.items()},
            "boxes_per_class": {name: _boxes_per_class(split) for name, split in self.splits.items()},
            "totals": self.totals and self.totals.to_json(),
            "problems": [str(problem) for problem in self.problems],
            "trainable": self.trainable,
            "note": self.note,
        }

    def __str__(self) -> str:
        lines = (
            [
                f"Layout: {self.layout.upper()}, {counted(len(self.classes), 'class')}",
                "",
                *self._table(),
                "",
                str(self.totals),
                "",
            ]
            if self.layout
            else []
        )
        if self.note:
            lines.append(f"Note: {self.note}")
        lines += [f"{'Error' if problem.fatal else 'Warning'}: {problem}" for problem in self.problems]
        lines.append("The data set can be trained on." if self.trainable else "The data set cannot be trained on.")
        return "\n".join(lines)

    def _table(self) -> list[str]:
        titles = ["", "images", "  without objects", "boxes", "  difficult or crowd", "boxes per class"]
        columns = [[*titles, *(f"  {printable(name)}" for name in self.classes)]]
        for name, split in self.splits.items():
            totals = len(split), (np.diff(split.offsets) == 0).sum(), len(split.boxes), split.ignore.sum()
            counts = _boxes_per_class(split).values()
            columns.append([printable(name), *(f"{n:,}" for n in totals), "", *(f"{n:,}" for n in counts)])
        widths = [max(map(len, column)) for column in columns]
        return [
            "  ".join([title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for title, *cells in zip(*columns, strict=True)
        ]


def check_dataset(
    path: str | os.PathLike[str], *, format: str | None = None, train_split: str | None = None, seed: int = 0
) -> DatasetReport:
    """Read a data set as training does, but list its broken files in the report instead of raising."""
    dataset, problems = read_despite_errors(path, format, train_split, seed, skip_missing=False, keep_unreadable=True)
    if dataset is None:
        return DatasetReport(None, (), {}, problems, None, None, None)
    intact, note = not any(problem.fatal for problem in problems), None
    if intact:
        try:
            train, _, note = dataset.for_training()
            problems += tuple(_untrained_classes(dataset, train))
        except DatasetError as error:
            problems += error.problems
    splits = {
        name: split.subset(np.flatnonzero(split.widths)) if intact else split for name, split in dataset.splits.items()
    }
    errors_first = tuple(sorted(problems, key=lambda problem: not problem.fatal))
    return DatasetReport(
        dataset.layout, dataset.classes, splits, errors_first, dataset if intact else None, dataset.totals, note
    )


def _boxes_per_class(split: Split) -> dict[str, int]:
    return dict(zip(split.classes, np.bincount(split.labels, minlength=len(split.classes)).tolist(), strict=True))


def _untrained_classes(dataset: LabelledImages, train: Split) -> list[Problem]:
    """Classes that will be scored but never learned."""
    used = np.concatenate([split.labels for split in dataset.splits.values()])
    untrained = np.setdiff1d(used, train.labels[~train.ignore])
    return [
        Problem(dataset.path, f"the class {dataset.classes[label]!r} has no box to train on") for label in untrained
    ]
