"""Recognising a data set's layout from one path."""

import os

import numpy as np

from fastdet.data.files import FileTree, folder_of, suffix
from fastdet.data.problems import DatasetError, Problem
from fastdet.data.readers.assembly import build_records
from fastdet.data.readers.coco import read_coco
from fastdet.data.readers.coco_files import find_coco_files
from fastdet.data.readers.draft import Draft
from fastdet.data.readers.pairing import loose_stem
from fastdet.data.readers.voc import read_voc
from fastdet.data.readers.yolo import read_yolo
from fastdet.data.readers.yolo_description import find_descriptions
from fastdet.data.splits.division import LabelledImages

_LAYOUTS = "Pascal VOC XML, COCO JSON or YOLO text"


def read_dataset(path: str | os.PathLike[str], *, train_split: str | None = None, seed: int = 0) -> LabelledImages:
    """Read a Pascal VOC, COCO or YOLO data set, and check its images and boxes.

    Args:
        path: The data set's folder, or one COCO JSON file, or a YOLO YAML file.
        train_split: The split to train on, instead of the usual choice.
        seed: Chooses the images that are held out when there is no validation split.

    Raises:
        DatasetError: Lists every broken file with its cause.
    """
    dataset, problems = read_despite_errors(path, train_split=train_split, seed=seed)
    if dataset is None or any(problem.fatal for problem in problems):
        raise DatasetError.listing([problem for problem in problems if problem.fatal])
    return dataset


def read_despite_errors(
    path: str | os.PathLike[str], *, train_split: str | None, seed: int
) -> tuple[LabelledImages | None, tuple[Problem, ...]]:
    """As much of a data set as can be read, which is fit only for counting if any problem is fatal."""
    location = os.path.abspath(os.path.expanduser(path))
    try:
        draft = _read_draft(location)
    except DatasetError as error:
        return None, error.problems
    images = build_records(draft)
    problems = tuple(dict.fromkeys(draft.problems))
    if not len(images):
        # With nothing left, whatever was skipped is the reason.
        reasons = tuple(Problem(item.file, item.cause.removesuffix("; skipped"), item.line, True) for item in problems)
        return None, reasons or (Problem(location, "has no annotated images", fatal=True),)
    members = {name: np.unique(indices) for name, indices in draft.members.items()}
    labels = range(len(images.classes))
    category_ids = {name: tuple(map(ids.get, labels)) for name, ids in draft.category_ids.items()}
    if any(problem.fatal for problem in problems):
        train_split = None  # The split may be missing because of those errors, which matter more.
    dataset = LabelledImages(location, draft.layout, images, members, category_ids, problems, train_split, seed)
    return dataset, dataset.problems


def _read_draft(path: str) -> Draft:
    if os.path.isdir(path):
        return _read_folder(FileTree(path))
    if not os.path.exists(path):
        raise DatasetError.in_file(path, "does not exist")
    if suffix(path) in (".yaml", ".yml"):
        return read_yolo(folder_of(path), path)
    if suffix(path) == ".json":
        tree = FileTree(folder_of(path))
        beside_images = tree.images and not os.path.basename(tree.root).lower().startswith("annotation")
        return read_coco(tree if beside_images else FileTree(folder_of(tree.root)), [path])
    raise DatasetError.in_file(path, "is not a folder, a COCO JSON file or a YOLO YAML file; unpack an archive first")


def _read_folder(tree: FileTree) -> Draft:
    xml_files, text_files = tree.files(".xml"), tree.files(".txt")
    image_stems = set(map(loose_stem, tree.images)) if xml_files or text_files else set()
    xml_count, text_count = (
        sum(loose_stem(file) in image_stems for file in files) for files in (xml_files, text_files)
    )
    # XML comes first, since it alone marks difficult objects; but not a few strays among YOLO labels.
    if xml_count and 2 * xml_count >= text_count:
        draft = read_voc(tree)
        if text_count:
            draft.report(tree.root, "also has YOLO label files; pass their YAML file to read those instead of the XML")
        return draft

    descriptions = find_descriptions(tree)
    coco = None
    if not (descriptions and text_count) and (json_files := find_coco_files(tree)):
        coco = read_coco(tree, json_files)
        if coco.images or any(problem.fatal for problem in coco.problems):
            return coco
    if len(descriptions) > 1:
        raise DatasetError.in_file(tree.root, f"has several YAML files; pass one of {', '.join(descriptions[:5])}")
    if descriptions or text_count:
        return read_yolo(tree.root, next(iter(descriptions), None))
    if coco is not None:
        coco.report(tree.root, _nothing_found(tree))
        return coco
    raise DatasetError.in_file(tree.root, _nothing_found(tree))


def _nothing_found(tree: FileTree) -> str:
    if not tree.images:
        return "has no images; pass the folder that holds both the images and their annotations"
    return f"has {len(tree.images):,} images, but no {_LAYOUTS} for them; export the labels in one of those formats"
