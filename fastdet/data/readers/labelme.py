"""LabelMe JSON: one file per image, which it names in `imagePath`. AnyLabeling and X-AnyLabeling write it too."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from fastdet.data.files import FileTree, folder_of, group_by, loose_stem, progress, starts_like
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.documents import parse_json
from fastdet.data.readers.draft import Draft, Size
from fastdet.data.readers.lists import assign_splits
from fastdet.data.readers.pairing import pair_by_stem, read_pairs
from fastdet.data.readers.shapes import NO_AREA, Box, around_points

MAX_LABELME_BYTES = 256 << 20  # A file may hold its whole image.

_KEYS = re.compile(rb'"(shapes|imagePath|imageData)"\s*:')
_WITH_AREA = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle", "rotation", "quadrilateral")
_WITHOUT_AREA = ("point", "points", "line", "linestrip", "cuboid")
_NOT_CLASSES = ("__ignore__", "_background_")


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # Early versions drew only polygons.
    group_id: int | str | None = None
    difficult: bool | None = None

    def __post_init__(self) -> None:
        self.shape_type = (self.shape_type or "polygon").strip().lower()
        if self.shape_type not in _WITH_AREA + _WITHOUT_AREA:
            raise ValueError(f"the `shape_type` {excerpt(self.shape_type)} is unknown")


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def find(tree: FileTree) -> list[str]:
    """JSON with LabelMe's keys. Beside such files, one with an image's stem counts too, since it may be broken."""
    files = tree.files(".json")
    if not any(starts_like(file, _KEYS) for file in files):
        return []
    return [file for file in files if loose_stem(file) in tree.image_stems or starts_like(file, _KEYS)]


def read(files: Sequence[str], tree: FileTree, draft: Draft) -> None:
    documents: dict[str, _Document | DatasetError] = {}
    for file in progress(files, "Reading annotations"):
        try:
            documents[file] = parse_json(file, MAX_LABELME_BYTES, _Document, "LabelMe")
        except DatasetError as error:
            documents[file] = DatasetError.listing(error.problems)  # without the traceback, which holds the content
    pairs = _pair(documents, tree, draft)
    read_pairs(files, pairs, assign_splits(tree, pairs, draft), partial(_add_shapes, documents, draft), draft)


def _pair(documents: dict[str, _Document | DatasetError], tree: FileTree, draft: Draft) -> dict[str, str]:
    """By `imagePath`, or by stem where that leads nowhere, as it does once files have been moved or renamed."""
    present = set(tree.images)
    declared: dict[str, str] = {}
    stems = {(folder_of(image), loose_stem(image)) for image in present}
    for file, document in documents.items():
        name = document.image_path if isinstance(document, _Document) else None
        image = os.path.normpath(os.path.join(folder_of(file), (name or "").replace("\\", "/")))
        if image not in present:
            continue
        if loose_stem(image) != loose_stem(file) and (folder_of(image), loose_stem(file)) in stems:
            cause = f"has the stem of one image, but its `imagePath` names another, {excerpt(name or '')}"
            draft.report(file, f"{cause}; correct or empty it", fatal=True)
        elif (rival := declared.setdefault(image, file)) != file:
            draft.report(rival, f"and {file} both describe {image}; remove one", fatal=True)
    rest = sorted(documents.keys() - declared.values())
    return pair_by_stem(rest, [image for image in tree.images if image not in declared], draft) | declared


def _add_shapes(documents: dict[str, _Document | DatasetError], draft: Draft, file: str, image: int) -> Size:
    if isinstance(document := documents[file], DatasetError):
        raise document
    try:
        for shape, box, reason in _objects(document.shapes):
            if reason:
                draft.report(file, f"a shape of {excerpt(str(shape.label))} {reason}")
            label = draft.classes.label(str(shape.label))
            draft.add_object(draft.no_image(reason) if reason else image, box, label, 0, bool(shape.difficult))
    except ValueError as error:
        raise DatasetError.in_file(file, str(error)) from error
    return document.image_width or 0, document.image_height or 0


def _objects(shapes: list[_Shape]) -> Iterator[tuple[_Shape, Box, str | None]]:
    """Each shape with its box, and the reason if it is no object. Polygons of one label and group are one."""

    def identity(shape: _Shape) -> object:
        is_part = shape.group_id is not None and shape.shape_type == "polygon"
        return (shape.label, shape.group_id) if is_part else id(shape)

    for shape, *parts in group_by(identity, shapes).values():
        if not str(shape.label).strip():
            raise ValueError("a shape has no label")
        if shape.label in _NOT_CLASSES:
            yield from ((part, (0, 0, 0, 0), "marks no object") for part in (shape, *parts))
        elif shape.shape_type in _WITHOUT_AREA:
            yield shape, (0, 0, 0, 0), NO_AREA
        else:
            yield shape, around_points([value for part in (shape, *parts) for value in _box(part)]), None
            yield from ((part, (0, 0, 0, 0), "is joined to another polygon of its group") for part in parts)


def _box(shape: _Shape) -> Box:
    if shape.shape_type == "circle" and len(shape.points) == 2:  # its centre, and a point on it
        (x, y), radius = shape.points[0], math.dist(*shape.points)
        return x - radius, y - radius, x + radius, y + radius
    x1, y1, x2, y2 = around_points([value for point in shape.points for value in point])
    last = shape.shape_type == "mask"  # whose points are its first and last pixels
    return x1, y1, x2 + last, y2 + last
