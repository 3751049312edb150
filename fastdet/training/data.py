"""A run's training and validation images."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastdet.data import Split, read_class_names, read_dataset
from fastdet.data.class_names import match_classes, tidy
from fastdet.data.readers.assembly import REPEATED
from fastdet.errors import FastdetError, option_name
from fastdet.evaluation.held_out import image_keys, same_images, unseen_images
from fastdet.models.model_file import read_classes, read_notes
from fastdet.models.tensor_files import TensorFile
from fastdet.training.data_identity import difference
from fastdet.training.reporter import Reporter
from fastdet.training.settings import Settings

_PROBLEMS_SHOWN = 5
_MAX_TRAINED_KEYS = 1_000_000  # a safetensors header holds 100 MB


class RunData(NamedTuple):
    train: Split
    val: Split
    # For the model file: `held_out` and `trained_on`, if the set has no validation images of its own, and any
    # `background_classes`.
    notes: dict[str, list[str]]

    def with_classes(self, names: list[str]) -> Self:
        return self._replace(train=self.train.with_classes(names), val=self.val.with_classes(names))

    def counts(self) -> list[int]:
        return [len(self.train), len(self.val)]


def evenly_spread(split: Split, count: int) -> Split:
    """At most `count` of the images."""
    count = min(count, len(split))
    return split.subset(np.arange(count) * len(split) // count)


def read_run_data(
    path: str | os.PathLike[str], settings: Settings, resumed: TensorFile | None, reporter: Reporter
) -> RunData:
    """`resumed` is the state that the run goes on from."""
    dataset = read_dataset(
        path,
        format=settings.format,
        train_split=settings.train_split,
        seed=settings.seed,
        skip_missing=resumed is not None,
        keep_unreadable=True,
        known_classes=_known_classes(settings, resumed),
    )
    earlier: dict[str, Any] = {}
    if resumed is not None:  # it has its own record, and the weights may be gone
        earlier = resumed.description or {}
        if dataset.totals.boxes.left_out.get(REPEATED):
            earlier.pop("fingerprint", None)  # format 1 hashed the repeats too, so its hash can never match
    elif settings.weights is not None:
        earlier = read_notes(settings.weights)
    held_out, trained_on = earlier.get("held_out", []), earlier.get("trained_on", [])
    choose = unseen_images(held_out, trained_on) if resumed is None else same_images(held_out)
    background = earlier.get("background_classes", []) if resumed else _unchosen_classes(dataset.classes, settings)
    train, val, note = dataset.for_training(choose if held_out else None)
    train, val = train.without_classes(background), val.without_classes(background)
    if resumed is not None and held_out:
        classes = earlier["model"]["classes"]
        if difference(resumed, train.with_classes(classes), val.with_classes(classes)):
            train, val, note = dataset.for_training()  # images were saved anew, but the seed may still find them
            train, val = train.without_classes(background), val.without_classes(background)
    reporter.say(str(dataset.totals))
    for problem in dataset.problems[:_PROBLEMS_SHOWN]:
        reporter.say(str(problem))
    if len(dataset.problems) > _PROBLEMS_SHOWN:
        reporter.say(f"`fastdet check` lists all {len(dataset.problems):,} problems.")
    if note:
        reporter.say(f"Note: {note}.")
    if background:
        reporter.say(f"Note: objects of the other classes count as background: {', '.join(background)}.")
    notes = {"background_classes": background} if background else {}
    if val.ignore.all():
        reporter.say("Note: the validation images have no objects, so AP is 0 and the last model is kept.")
    if not note:
        return RunData(train, val, notes)
    held_out = image_keys(val)
    if resumed is None and not set(held_out).isdisjoint(trained_on):
        reporter.say(f"Note: {settings.weights} has learnt from the validation images, so AP will read too high.")
    trained_on = sorted({*trained_on, *image_keys(train)})[:_MAX_TRAINED_KEYS]
    return RunData(train, val, notes | {"held_out": held_out, "trained_on": trained_on})


def chosen_classes(settings: Settings) -> Sequence[str] | None:
    if isinstance(settings.classes, str):
        return read_class_names(settings.classes)
    if settings.classes is not None and len(set(map(tidy, settings.classes))) < len(settings.classes):
        raise FastdetError(f"{option_name('classes')} names a class twice: {', '.join(settings.classes)}")
    return settings.classes


def _unchosen_classes(own: Sequence[str], settings: Settings) -> list[str]:
    """Those of the set's classes that the user left out. A slip in a name must not pass for that."""
    if (chosen := chosen_classes(settings)) is None:
        return []
    unchosen = [name for name, label in zip(own, match_classes(own, chosen), strict=True) if label is None]
    unknown = [name for name, label in zip(chosen, match_classes(chosen, own), strict=True) if label is None]
    return [] if unknown else unchosen  # `with_classes` then names any objects that would be lost


def _known_classes(settings: Settings, resumed: TensorFile | None) -> Sequence[str]:
    if resumed is not None:
        return list((resumed.description or {})["model"]["classes"])
    if (chosen := chosen_classes(settings)) is not None:
        return chosen
    return () if settings.weights is None else read_classes(settings.weights)
