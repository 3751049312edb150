"""A run's training and validation images, and how it knows them again."""

import hashlib
import json
import os
from typing import NamedTuple, Self

import numpy as np

from fastdet.data import Split, read_dataset
from fastdet.data.files import name_key
from fastdet.evaluation.held_out import image_keys, images_among
from fastdet.models.model_file import read_notes
from fastdet.training.reporter import Reporter
from fastdet.training.settings import Settings

_PROBLEMS_SHOWN = 5


class RunData(NamedTuple):
    train: Split
    val: Split
    held_out: list[str]  # the keys of the validation images, if they had to be taken from the training images

    def with_classes(self, names: list[str]) -> Self:
        return self._replace(train=self.train.with_classes(names), val=self.val.with_classes(names))

    def counts(self) -> list[int]:
        return [len(self.train), len(self.val)]

    def fingerprint(self) -> str:
        """Covers what must stay for a run's scores to compare: each split's images, and the validation objects.

        The set may move, and training labels may be corrected.
        """
        train, val = self.train, self.val
        names = [[name_key(os.path.basename(own.paths[index])) for index in range(len(own))] for own in (train, val)]
        digest = hashlib.sha256(json.dumps(names).encode())
        for column in (val.offsets, val.labels, val.ignore, np.rint(val.boxes)):
            digest.update(column.astype("<i8").tobytes())
        return digest.hexdigest()


def read_run_data(path: str | os.PathLike[str], settings: Settings, reporter: Reporter) -> RunData:
    dataset = read_dataset(path, train_split=settings.train_split, seed=settings.seed)
    train, val, note = dataset.for_training()
    for problem in dataset.problems[:_PROBLEMS_SHOWN]:
        reporter.say(str(problem))
    if len(dataset.problems) > _PROBLEMS_SHOWN:
        reporter.say(f"`fastdet check` lists all {len(dataset.problems):,} problems.")
    if note:
        reporter.say(f"Note: {note}.")
    if val.ignore.all():
        reporter.say("Note: the validation images have no objects, so AP is 0 and the last model is kept.")
    return RunData(train, val, image_keys(val) if note else [])


def report_reused_images(data: RunData, weights: str, reporter: Reporter) -> None:
    """Say so if `weights` came from these images too, but with others held out."""
    earlier = read_notes(weights).get("held_out")
    if earlier and not set(data.held_out) <= set(earlier) and any(images_among(own, earlier) for own in data[:2]):
        reporter.say(
            f"Note: {weights} held out other images of this set, so it has probably trained on some that validate now, "
            "and AP will read too high. A `val` split of images that it never saw avoids that."
        )
