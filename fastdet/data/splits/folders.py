"""Splits from the names of folders."""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from fastdet.data.files import folder_of
from fastdet.data.problems import DatasetError
from fastdet.data.splits.names import ROLE_WORDS, exact_split, sibling_splits, split_rank, with_further_training


class FolderSplit(NamedTuple):
    name: str | None = None
    folder: str = ""  # which names it
    is_sure: bool = False  # another split's folder lies beside that
    is_doubtful: bool = False


class FolderSplits:
    """Judges each folder below the root among those of its siblings that hold any of `files`."""

    def __init__(self, root: str, files: Iterable[str]) -> None:
        children: dict[str, set[str]] = defaultdict(set)
        for folder in set(map(folder_of, files)):
            while folder != root and folder.startswith(os.path.join(root, "")):
                children[folder_of(folder)].add(os.path.basename(folder))
                folder = folder_of(folder)
        self._splits: dict[str, FolderSplit] = {}
        for parent, names in sorted(children.items()):
            self._splits |= _divide(parent, names, self._splits.get(parent, FolderSplit()))

    def around(self, path: str) -> FolderSplit:
        """What the folders above a file suggest."""
        while (folder := folder_of(path)) not in self._splits and folder != path:
            path = folder
        return self._splits.get(folder, FolderSplit())

    def splits_of(self, paths: Iterable[str]) -> dict[str, str | None]:
        """The splits of the files that nothing else places."""
        around = cache(lambda folder: self.around(folder + os.sep))
        splits = {path: around(folder_of(path)) for path in paths}
        found = set(splits.values())
        # Taking a class named `train` for the split would leave out all other images.
        leaves_out = {split.name for split in found} == {"train", None}
        unplaced = {folder_of(path) + os.sep for path, split in splits.items() if not split.name}

        def is_stray(own: FolderSplit) -> bool:
            """As `covid/test` is, where the other images are in `lab/beaker` and none lies beside it."""
            return bool(unplaced) and not any(other.startswith(folder_of(own.folder) + os.sep) for other in unplaced)

        unsure = (own for own in found if own.name and not own.is_sure)
        if doubts := sorted(own for own in unsure if own.is_doubtful or leaves_out or is_stray(own)):
            cause = f"could be the `{doubts[0].name}` split, or a folder like the others beside it"
            advice = "rename it, or put the images of each split under `train`, `val` and `test`"
            raise DatasetError.in_file(doubts[0].folder, f"{cause}; {advice}")
        return {path: split.name for path, split in splits.items()}


def _divide(parent: str, names: set[str], outer: FolderSplit) -> dict[str, FolderSplit]:
    splits, is_doubtful = sibling_splits(names)
    splits = with_further_training(splits, names)
    if outer.is_sure and outer.name != "trainval":
        # `test/train` and `train/test_tube` are classes, but `train/val` keeps its images out of training.
        splits = {
            name: own for name in names if (own := exact_split(name)) and split_rank(own) > split_rank(outer.name)
        }
        is_doubtful = sum(not ROLE_WORDS.fullmatch(name) for name in names) > 1
    is_sure = not is_doubtful and (outer.is_sure or len(set(splits.values())) > 1)
    folders = dict.fromkeys((os.path.join(parent, name) for name in names), outer)
    for name, split in splits.items():
        if split != outer.name:
            folder = os.path.join(parent, name)
            folders[folder] = FolderSplit(split, folder, is_sure, is_doubtful)
    return folders
