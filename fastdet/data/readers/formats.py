"""The formats, and which one a path is read in."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastdet.data.files import OTHER_PICTURE_SUFFIXES, FileTree, folder_of, loose_stem, suffix
from fastdet.data.problems import DatasetError
from fastdet.data.readers import coco, cvat, labelme, tables, voc, yolo
from fastdet.data.readers.draft import Draft
from fastdet.data.readers.yolo_description import Description, find_descriptions
from fastdet.errors import FastdetError
from fastdet.wording import counted

Read = Callable[[Sequence[str], FileTree, Draft], None]

# Each format's `find` and `read`. XML comes first, since it alone of the usual three marks difficult objects.
_READERS: dict[str, tuple[Callable[[FileTree], list[str]], Read]] = {
    "voc": (voc.find, voc.read),
    "coco": (coco.find, coco.read),
    "yolo": (yolo.find, yolo.read),
    "labelme": (labelme.find, labelme.read),
    "cvat": (cvat.find, cvat.read),
    "csv": (tables.find, tables.read),
}
_SINGLE_FILES = {".yaml": "yolo", ".yml": "yolo", ".json": "coco", ".xml": "cvat", ".csv": "csv", ".tsv": "csv"}
_NAMES = "Pascal VOC XML, COCO JSON, YOLO text, LabelMe JSON, CVAT XML or CSV"


class Source(NamedTuple):
    draft: Draft
    tree: FileTree
    label_files: dict[str, list[str]]  # by format
    is_whole: bool = True  # False where one file picks its images from a larger tree


def read_source(path: str, format: str | None) -> Source:
    if format not in (None, *_READERS):
        raise FastdetError(f"format must be one of {', '.join(_READERS)}; got {format!r}")
    if os.path.isdir(path):
        return _read_folder(FileTree(path), format)
    if not os.path.exists(path):
        raise DatasetError.in_file(path, "does not exist")
    if (own := _SINGLE_FILES.get(suffix(path))) is None:
        raise DatasetError.in_file(path, "is not a folder or a JSON, YAML, XML or CSV file; unpack an archive first")
    if format not in (None, own):
        raise DatasetError.in_file(path, f"is not a whole data set in the {format} format; pass the set's folder")
    draft = Draft(own)
    if own == "yolo":
        description = Description.read(path)
        tree = FileTree(folder_of(path), walk=not description.sources)
        yolo.read(yolo.find(tree), tree, draft, description)
        return Source(draft, tree, {own: yolo.find(tree)})
    tree = FileTree(folder_of(path))
    if not tree.images or os.path.basename(tree.root).lower().startswith("annotation"):
        tree = FileTree(folder_of(tree.root))
    _READERS[own][1]([path], tree, draft)
    return Source(draft, tree, {own: [path]}, is_whole=False)


def _read_folder(tree: FileTree, format: str | None) -> Source:
    """The first format that labels every image in which any format has a box."""
    if not tree.images and (others := tree.files(*OTHER_PICTURE_SUFFIXES)) and not find_descriptions(tree):
        cause = f"has only pictures that cannot be read, such as {others[0]}; convert them to JPEG or PNG"
        raise DatasetError.in_file(tree.root, cause)
    found = {name: files for name, (find, _) in _READERS.items() if (files := find(tree))}
    drafts = []
    for draft in _drafts(tree, found, format):
        drafts.append(draft)
        if sum(image.label_file is not None for image in draft.images) == len(tree.images):
            break  # No other can know more.
    if not drafts:
        cause = f"has {counted(len(tree.images), 'image')}, but no {f'{format} labels' if format else _NAMES} for them"
        advice = "has no images; pass the folder that holds both the images and their labels"
        raise DatasetError.in_file(tree.root, cause if tree.images else advice)
    drafts = [own for own in drafts if own.images or any(problem.fatal for problem in own.problems)] or drafts[:1]
    if len(drafts) > 1:
        stems = {draft: _labelled_stems(draft, found.get(draft.format, []), tree) for draft in drafts}
        needed = set().union(*(with_boxes for _, with_boxes in stems.values()))
        if not (drafts := [draft for draft, (labelled, _) in stems.items() if needed <= labelled]):
            counts = ", ".join(f"{draft.format} ({len(labelled):,})" for draft, (labelled, _) in stems.items())
            raise DatasetError.in_file(tree.root, f"has labels for different images in {counts}; choose with --format")
    return Source(drafts[0], tree, found)


def _drafts(tree: FileTree, found: dict[str, list[str]], format: str | None) -> Iterator[Draft]:
    descriptions = find_descriptions(tree) if format in (None, "yolo") else []
    # A YAML file declares a set, so it goes before COCO, while bare text files could be anything.
    order = ["voc", *(["yolo"] if descriptions else []), *found]
    for name in [format] if format else dict.fromkeys(order):
        read = partial(_read_described, descriptions) if name == "yolo" and descriptions else _READERS[name][1]
        if name in found or (name == "yolo" and descriptions):
            with (draft := Draft(name)).collecting_errors():
                read(found.get(name, []), tree, draft)
            yield draft


def _read_described(descriptions: list[str], files: Sequence[str], tree: FileTree, draft: Draft) -> None:
    if len(descriptions) > 1:
        raise DatasetError.in_file(tree.root, f"has several YAML files; pass one of {', '.join(descriptions[:5])}")
    yolo.read(files, tree, draft, Description.read(descriptions[0]))


def _labelled_stems(draft: Draft, files: list[str], tree: FileTree) -> tuple[set[str], set[str]]:
    """Of the images that a format labels, and of those in which it has boxes."""
    if not draft.images:  # It is broken, and a few strays of another format must not stand in for it.
        return (claimed := set(map(loose_stem, files)) & tree.image_stems), claimed
    with_boxes = (draft.images[int(index)] for index in np.unique(draft.objects["image"]) if index >= 0)
    return {loose_stem(own.path) for own in draft.images if own.label_file}, {
        loose_stem(own.path) for own in with_boxes
    }
