"""Recognising a data set's layout from one path."""

import os

from fastdet.data.assembly import build_records
from fastdet.data.files import FileTree
from fastdet.data.problems import DatasetError
from fastdet.data.splits import LabelledImages
from fastdet.data.voc import read_voc


def read_dataset(path: str | os.PathLike[str], *, train_split: str | None = None, seed: int = 0) -> LabelledImages:
    location = os.path.abspath(os.path.expanduser(path))
    draft = read_voc(FileTree(location))
    images = build_records(draft)
    if errors := [problem for problem in draft.problems if problem.fatal]:
        raise DatasetError.listing(errors)
    members = draft.split_members()
    return LabelledImages(location, "voc", images, members, draft.category_ids, draft.problems, train_split, seed)
