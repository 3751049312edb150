"""Reading a data set from one path."""

import gc
import os
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fastdet.data.problems import DatasetError, MissingImage, Problem
from fastdet.data.readers.accounting import account
from fastdet.data.readers.assembly import build_records
from fastdet.data.readers.formats import read_source
from fastdet.data.splits.division import LabelledImages

UNREADABLE_SHARE = 0.01  # more point to a deeper fault, such as an unfinished download


def read_dataset(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    train_split: str | None = None,
    seed: int = 0,
    skip_missing: bool = False,
    keep_unreadable: bool = False,
    known_classes: Iterable[str] = (),
) -> LabelledImages:
    """Read a data set, and check its images and boxes.

    Args:
        path: The data set's folder, or one COCO JSON, YOLO YAML, CVAT XML or CSV file.
        format: "voc", "coco", "yolo", "labelme", "cvat" or "csv", for a folder with labels in several.
        train_split: The split to train on, instead of the usual choice.
        seed: Chooses the images that are held out when there is no validation split.
        skip_missing: Report and leave out images that a COCO, CVAT or CSV file lists but that are not there.
        keep_unreadable: Only report unreadable images, if they are at most 1%. They stay in their splits, with a size
            of 0 and no boxes, and loading one raises.
        known_classes: A model's. Those that differ only in case stay apart, as if the set declared them.

    Returns:
        The classes, the splits and the problems that were not fatal.

    Raises:
        DatasetError: Lists every broken file with its cause.
    """
    dataset, problems = read_despite_errors(
        path, format, train_split, seed, skip_missing, keep_unreadable, known_classes
    )
    if dataset is None or any(problem.fatal for problem in problems):
        raise DatasetError.listing([problem for problem in problems if problem.fatal])
    return dataset


def read_despite_errors(
    path: str | os.PathLike[str],
    format: str | None,
    train_split: str | None,
    seed: int,
    skip_missing: bool,
    keep_unreadable: bool,
    known_classes: Iterable[str] = (),
) -> tuple[LabelledImages | None, tuple[Problem, ...]]:
    """As much of a data set as can be read, which is fit only for counting if any problem is fatal."""
    location, was_collecting = os.path.abspath(os.path.expanduser(path)), gc.isenabled()
    try:
        gc.disable()  # It would search the many small objects that readers keep, again and again.
        source = read_source(location, format)
    except DatasetError as error:
        return None, error.problems
    finally:
        if was_collecting:
            gc.enable()
    draft = source.draft
    draft.classes.keep_apart(known_classes)
    if skip_missing:
        draft.problems = [replace(own, fatal=False) if isinstance(own, MissingImage) else own for own in draft.problems]
    if not draft.images and (errors := tuple(problem for problem in draft.problems if problem.fatal)):
        return None, errors
    images, class_of_label, boxes_left_out = build_records(draft, source.tree)
    unreadable = {images.paths[index] for index in np.flatnonzero(images.widths == 0).tolist()}
    if keep_unreadable and len(unreadable) <= UNREADABLE_SHARE * len(images):
        draft.problems = [replace(own, fatal=False) if own.file in unreadable else own for own in draft.problems]
    totals = account(source, images, boxes_left_out)
    problems = tuple(dict.fromkeys(draft.problems))
    if not len(images):
        # With nothing left, whatever was skipped is the reason.
        reasons = tuple(Problem(item.file, item.cause.removesuffix("; skipped"), item.line, True) for item in problems)
        return None, reasons or (Problem(location, "has no annotated images", fatal=True),)
    members = {name: np.unique(indices) for name, indices in draft.members.items()}
    category_ids = {
        name: tuple(map({class_of_label[label]: own for label, own in ids.items()}.get, range(len(images.classes))))
        for name, ids in draft.category_ids.items()
    }
    if any(problem.fatal for problem in problems):
        train_split = None  # The split may be missing because of those errors, which matter more.
    formats = [draft.format, *source.label_files]
    dataset = LabelledImages(location, formats, images, members, category_ids, problems, totals, train_split, seed)
    return dataset, dataset.problems
