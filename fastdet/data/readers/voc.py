"""Pascal VOC XML: one file per image, with the image's stem."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from lxml import etree

from fastdet.data.files import MAX_ANNOTATION_BYTES, FileTree, loose_stem, starts_like
from fastdet.data.problems import excerpt
from fastdet.data.readers.documents import is_true, parse_xml, plain_tag
from fastdet.data.readers.draft import Draft, Size
from fastdet.data.readers.lists import assign_splits
from fastdet.data.readers.pairing import pair_by_stem, read_pairs
from fastdet.data.readers.shapes import around_turned

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROOT = re.compile(rb"<annotation[\s>]", re.IGNORECASE)


def find(tree: FileTree) -> list[str]:
    return [file for file in tree.files(".xml") if loose_stem(file) in tree.image_stems or starts_like(file, _ROOT)]


def read(files: Sequence[str], tree: FileTree, draft: Draft) -> None:
    # Tools write no XML for an image that nobody has looked at, so it cannot pass for background.
    pairs = pair_by_stem(files, tree.images, draft)
    read_pairs(files, pairs, assign_splits(tree, pairs, draft), partial(_read_file, draft), draft)


def _read_file(draft: Draft, file: str, image: int) -> Size:
    root, skipped_lines = parse_xml(file, MAX_ANNOTATION_BYTES, "annotation", "Pascal VOC")
    objects = list(root.iter("{*}object", "{*}Object", "{*}OBJECT"))
    if not objects and any(plain_tag(element.tag) in ("bndbox", "xmin") for element in root.iter()):
        draft.report(file, "has boxes, but not inside <object> as Pascal VOC has them", fatal=True)
    for element in objects:
        if not len(element) and not (element.text or "").strip():
            continue  # Some tools mark an image without objects by `<object/>`.
        line = (element.sourceline or 0) + skipped_lines
        try:
            name, box, difficult = _read_object(element)
            draft.add_object(image, box, draft.classes.label(name), line, difficult)
        except ValueError as error:
            draft.report(file, str(error), line, fatal=True)
    size = _children(_children(root).get("size"))
    with suppress(ValueError):
        return float(_text(size, "width")), float(_text(size, "height"))
    return 0, 0


def _children(element: etree._Element | None) -> dict[str, etree._Element]:
    """Direct children only: a `part` has a name and a box of its own."""
    return {} if element is None else {plain_tag(child.tag): child for child in element}


def _text(children: dict[str, etree._Element], tag: str) -> str:
    return (children[tag].text or "").strip() if tag in children else ""


def _read_object(element: etree._Element) -> tuple[str, list[float], bool]:
    children = _children(element)
    if not (name := _text(children, "name")):
        raise ValueError("an object has no <name>")
    if "bndbox" not in children:
        raise ValueError(f"the object {excerpt(name)} has no <bndbox>")
    if sum(1 for _ in element.iterchildren("{*}bndbox")) > 1:
        raise ValueError(f"the object {excerpt(name)} has more than one <bndbox>")
    corners, box = _children(children["bndbox"]), []
    for tag in _CORNERS:
        try:
            box.append(float(_text(corners, tag)))
        except ValueError:
            found = excerpt(_text(corners, tag)) if tag in corners else "missing"
            raise ValueError(f"<{tag}> of the object {excerpt(name)} must be a number, but is {found}") from None
    for attribute in map(_children, children.get("attributes", ())):  # CVAT's
        with suppress(ValueError):  # A user's own attribute of this name may hold words.
            if _text(attribute, "name") == "rotation" and (degrees := float(_text(attribute, "value"))):
                x1, y1, x2, y2 = around_turned((box[0] - 1, box[1] - 1, box[2], box[3]), degrees)
                box = [x1 + 1, y1 + 1, x2, y2]
    return name, box, is_true(_text(children, "difficult"))
