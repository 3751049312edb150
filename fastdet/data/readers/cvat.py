"""CVAT's own XML, "CVAT for images": one file for a job, a task or a project."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress

from lxml import etree

from fastdet.data.files import FileTree, group_by, loose_stem, starts_like
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.documents import parse_xml, plain_tag
from fastdet.data.readers.draft import Draft
from fastdet.data.readers.listings import ListedImage, Listing, add_listings
from fastdet.data.readers.shapes import NO_AREA, Box, around_points, around_turned
from fastdet.data.splits.names import exact_split, split_rank

MAX_CVAT_BYTES = 512 << 20
_ROOT = re.compile(rb"<annotations[\s>]")

_WITHOUT_BOX = ("polyline", "points", "cuboid", "skeleton")


def find(tree: FileTree) -> list[str]:
    return [
        file for file in tree.files(".xml") if loose_stem(file) not in tree.image_stems and starts_like(file, _ROOT)
    ]


def read(files: Sequence[str], tree: FileTree, draft: Draft) -> None:
    parsed: list[tuple[Listing, list[etree._Element], etree._Element, int]] = []
    for file in files:
        with draft.collecting_errors():
            root, skipped_lines = parse_xml(file, MAX_CVAT_BYTES, "annotations", "CVAT")
            if root.find("track") is not None:
                raise DatasetError.in_file(file, 'has the tracks of a video; export it as "CVAT for images"')
            usual = root.findtext("meta/*/subset")
            for subset, images in group_by(lambda image: image.get("subset", usual), root.findall("image")).items():  # noqa: B023
                name = exact_split(subset) or subset if subset and subset != "default" else None
                parsed.append((Listing(file, list(map(_listed, images)), name), images, root, skipped_lines))
    add_listings([listing for listing, *_ in parsed], tree, draft)
    for listing, images, root, skipped_lines in sorted(parsed, key=lambda item: split_rank(item[0].split)):
        labels = (
            own for own in root.iterfind("meta/*/labels/label") if own.findtext("type") not in (*_WITHOUT_BOX, "tag")
        )
        draft.classes.declare(dict.fromkeys(name for own in labels if (name := own.findtext("name", "").strip())))
        for image, position in zip(images, listing.positions, strict=True):
            for shape in image:
                if shape.tag != "tag":  # which classifies the whole image
                    _add_shape(shape, position, listing.file, (shape.sourceline or 0) + skipped_lines, draft)


def _listed(image: etree._Element) -> ListedImage:
    listed = ListedImage(None, image.get("name", ""))
    with suppress(ValueError):
        listed.width, listed.height = _numbers(image, "width", "height")
    return listed


def _add_shape(shape: etree._Element, image: int, file: str, line: int, draft: Draft) -> None:
    try:
        if not (name := shape.get("label", "").strip()):
            raise ValueError(f"a <{plain_tag(shape.tag)}> has no label")
        if (box := _box(shape)) is None:
            draft.report(file, f"a shape of {excerpt(name)} {NO_AREA}", line)
            image = draft.no_image(NO_AREA)
        draft.add_object(image, box or (0, 0, 0, 0), draft.classes.label(name), line)
    except ValueError as error:
        draft.report(file, str(error), line, fatal=True)


def _box(shape: etree._Element) -> Box | None:
    (degrees,) = _numbers(shape, "rotation") if shape.get("rotation") else (0,)
    match tag := plain_tag(shape.tag):
        case "box":
            return around_turned(_numbers(shape, "xtl", "ytl", "xbr", "ybr"), degrees)
        case "ellipse":
            x, y, x_radius, y_radius = _numbers(shape, "cx", "cy", "rx", "ry")
            return around_turned((x - x_radius, y - y_radius, x + x_radius, y + y_radius), degrees, ellipse=True)
        case "mask":
            left, top, width, height = _numbers(shape, "left", "top", "width", "height")
            return left, top, left + width, top + height
        case "polygon":
            return around_points([_number(text, shape, "points") for text in re.split("[,;]", shape.get("points", ""))])
    if tag not in _WITHOUT_BOX:
        raise ValueError(f"the shape {excerpt(tag)} is unknown")
    return None


def _numbers(element: etree._Element, *names: str) -> list[float]:
    return [_number(element.get(name), element, name) for name in names]


def _number(text: str | None, element: etree._Element, name: str) -> float:
    try:
        return float(text or "")
    except ValueError:
        found = "missing" if text is None else excerpt(text)
        raise ValueError(f"`{name}` of a <{plain_tag(element.tag)}> must be a number, but is {found}") from None
