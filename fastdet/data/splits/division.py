"""A whole data set, and which of its images train, validate and test."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fastdet.data.problems import DatasetError, Problem
from fastdet.data.records import Split
from fastdet.data.splits.names import STANDARD_SPLITS, exact_split, split_rank
from fastdet.data.totals import Totals
from fastdet.errors import FastdetError
from fastdet.wording import counted

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT_IMAGES = 5000

# From the training images in a seeded order, the positions of those to hold out.
Choice = Callable[[Split], Sequence[int]]

_NO_IMAGES = np.empty(0, dtype=np.int64)


class LabelledImages:
    """What `read_dataset` found.

    Attributes:
        layout: The format: "voc", "coco", "yolo", "labelme", "cvat" or "csv".
        formats: That one, then any others that the folder has label files in.
        classes: The class names; labels are positions in it.
        splits: The splits as found. `trainval` appears as `train` and `val`, so that no image counts twice.
        problems: What was skipped or mended, with its file.
        totals: How many images, label files and boxes were found and used, and why the others were not.
    """

    def __init__(
        self,
        path: str,
        formats: Sequence[str],
        images: Split,
        members: Mapping[str, NDArray[np.int64]],
        category_ids: Mapping[str, tuple[int | str | None, ...]],
        problems: Sequence[Problem],
        totals: Totals,
        train_split: str | None,
        seed: int,
    ) -> None:
        self.path, self.layout, self.formats = path, formats[0], tuple(dict.fromkeys(formats))
        self.classes, self.totals = images.classes, totals
        self._images, self._category_ids, self._train_split, self._seed = images, category_ids, train_split, seed
        self._members = {name: indices for name, indices in members.items() if len(indices)}
        if "train" not in self._members and len(rest := np.setdiff1d(self._of("trainval"), self._of("val"))):
            self._members["train"] = rest
        shown = [name for name in self._members if name != "trainval" or not self._covered(name, "train", "val")]
        self.splits = {name: self._subset(name, self._members[name]) for name in sorted(shown, key=split_rank)}
        self.problems = (*problems, *self._overlaps())
        if train_split is not None:
            self._resolve(train_split)

    def __repr__(self) -> str:
        return f"LabelledImages({self.path!r}, layout={self.layout!r}, splits={self.splits})"

    def split(self, name: str) -> Split:
        """The named split. `train` and `val`, where the set has none of its own, are those of `for_training`."""
        standard = exact_split(name)
        if standard == "val" and not self._has_own_val():
            return self._divide()[1]
        if standard == "train" and "train" not in self._members:
            return self._divide()[0]
        name = self._resolve(name)
        return self.splits[name] if name in self.splits else self._subset(name, self._members[name])

    def for_training(self, choose: Choice | None = None) -> tuple[Split, Split, str | None]:
        """Training and validation images, and a note if the latter had to be taken from the former.

        `choose` then picks them in place of the seed, unless it picks none or all.
        """
        train, val, note = self._divide(choose)
        if train.ignore.all():
            raise DatasetError.in_file(self.path, f"has no boxes to train on: {_why_no_boxes(train, self.totals)}")
        return train, val, note

    def training_pool(self) -> Split:
        """The images that `for_training` divides, where the set has no validation images of its own."""
        return self._subset(*self._training_pool())

    def _divide(self, choose: Choice | None = None) -> tuple[Split, Split, str | None]:
        name, pool = self._training_pool()
        val = self._of("val")
        if self._has_own_val():
            train = np.setdiff1d(pool, val)
            if not len(train):
                raise DatasetError.in_file(self.path, "has no images to train on outside `val` and `test`")
            return self._subset(name, train), self._subset("val", np.setdiff1d(val, self._of("test"))), None
        if not len(pool):
            advice = "if they are for training, take that word out of the name of their folder, list or label file"
            raise DatasetError.in_file(self.path, f"has no images outside `test`; {advice}")
        if len(pool) == 1:
            only = self._subset(name, pool)
            return only, only, "the only training image validates too, so its score says nothing of new images"
        order, count = self._order_to_hold_out(pool)
        chosen = list(choose(self._subset(name, order))) if choose else []
        is_chosen = 0 < len(chosen) < len(pool)
        held_out = np.sort(order[chosen] if is_chosen else order[:count])
        method = "none that the model has learnt from" if is_chosen else f"seed {self._seed}"
        kind = "training" if np.isin(val, pool).any() else "`test`"
        reason = f"the `val` images are {kind} images" if len(val) else "the data set has no `val` split"
        outcome = f"{len(held_out):,} of {len(pool):,} training images are held out to validate ({method})"
        return self._subset(name, np.setdiff1d(pool, held_out)), self._subset(name, held_out), f"{reason}, so {outcome}"

    def _order_to_hold_out(self, pool: NDArray[np.int64]) -> tuple[NDArray[np.int64], int]:
        """The pool in a seeded order, and a count that, if it can, leaves each class an image to learn from."""
        count = min(max(round(len(pool) * HELD_OUT_SHARE), 1), MAX_HELD_OUT_IMAGES)
        order = np.random.default_rng(self._seed % (1 << 64)).permutation(pool)
        shuffled = self._images.subset(order)
        last_of_class = np.full(len(self.classes), -1)
        np.maximum.at(last_of_class, shuffled.labels[~shuffled.ignore], shuffled.image_indices[~shuffled.ignore])
        needed = np.unique(last_of_class[last_of_class >= 0])
        spare = np.delete(order, needed)
        return np.concatenate([spare, order[needed]]), min(count, len(spare) or count)

    def _has_own_val(self) -> bool:
        # The checkpoint is never chosen on `test`, also where it goes by the name of `val`.
        if "val" not in self._members or self._same("train", "val") or self._covered("val", "test"):
            return False
        # Whoever names `trainval` wants the `val` images trained on too.
        return self._train_split is None or not self._covered("val", self._resolve(self._train_split))

    def _training_pool(self) -> tuple[str, NDArray[np.int64]]:
        if self._train_split is None and "train" not in self._members:
            name = next((name for name in self._members if name not in STANDARD_SPLITS), "train")
            return name, np.setdiff1d(np.arange(len(self._images)), self._of("test"))
        name = self._resolve(self._train_split or "train")
        return name, self._of(name) if self._same(name, "test") else np.setdiff1d(self._of(name), self._of("test"))

    def _overlaps(self) -> list[Problem]:
        problems = []
        for name in ("val", "test"):
            if shared := len(np.intersect1d(self._of("train"), self._of(name))):
                outcome = "its score says nothing of new images" if self._same("train", name) else "they do not train"
                problems.append(Problem(self.path, f"{_overlap(shared, 'train', name)}; {outcome}"))
        if shared := len(np.intersect1d(self._of("val"), self._of("test"))):
            cause = f"{_overlap(shared, 'test', 'val')}; they do not choose the checkpoint"
            problems.append(Problem(self.path, cause))
        return problems

    def _resolve(self, name: str) -> str:
        for candidate in (name, exact_split(name)):
            if candidate in self._members:
                return candidate
        raise FastdetError(f"{self.path}: has no split named {name!r}; it has {', '.join(self._members)}")

    def _of(self, name: str) -> NDArray[np.int64]:
        return self._members.get(name, _NO_IMAGES)

    def _covered(self, name: str, *others: str) -> bool:
        return bool(np.isin(self._of(name), np.concatenate([self._of(other) for other in others])).all())

    def _same(self, name: str, other: str) -> bool:
        return name in self._members and np.array_equal(self._of(name), self._of(other))

    def _subset(self, name: str, indices: NDArray[np.int64]) -> Split:
        category_ids = self._category_ids.get(name, next(iter(self._category_ids.values()), None))
        return replace(self._images.subset(indices), category_ids=category_ids)


def _overlap(count: int, name: str, other: str) -> str:
    return f"{counted(count, 'image')} of `{name}` {'is' if count == 1 else 'are'} also in `{other}`"


def _why_no_boxes(train: Split, totals: Totals) -> str:
    if train.crowd.any():
        advice = "CVAT marks masks so; export as `CVAT for images`, or set `iscrowd` to 0"
        return f"each is a crowd (`iscrowd`) or ignored, and those do not train. {advice}"
    if len(train.boxes):
        return "each is marked `difficult` or `ignore`, and those do not train"
    dropped = ", ".join(f"{count:,} left out ({reason})" for reason, count in totals.boxes.left_out.items())
    return f"its training images have none. Of all its boxes: {dropped}" if dropped else "its training images have none"
