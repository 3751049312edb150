"""CSV with a row per box, as the TensorFlow Object Detection API, Roboflow, VoTT and keras-retinanet have it."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from fastdet.data.files import (
    IMAGE_SUFFIXES,
    FileTree,
    folder_of,
    group_by,
    name_key,
    read_text,
    starts_like,
    stem,
    suffix,
)
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.documents import is_true
from fastdet.data.readers.draft import Draft
from fastdet.data.readers.listings import ListedImage, Listing, add_listings
from fastdet.data.readers.lists import images_under
from fastdet.data.readers.references import path_parts
from fastdet.data.readers.shapes import around_points
from fastdet.data.splits.names import exact_split, split_rank

MAX_CSV_BYTES = 512 << 20

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FURTHER_CORNERS = ("x3", "y3", "x4", "y4")  # of a quadrilateral, whose x1, y1, x2, y2 are only one edge
# Each column's titles, the likeliest first, without case, spaces and underscores.
_TITLES = {
    "filename": ("filename", "image", "imagename", "imagepath", "imageid", "file", "filepath", "path"),
    "class": ("class", "classname", "label", "labelname", "category"),
    "split": ("split", "subset", "set"),
    **{name: (name, short) for name, short in zip(_CORNERS, ("x1", "y1", "x2", "y2"), strict=True)},
    **{name: (name,) for name in ("width", "height", "difficult", *_FURTHER_CORNERS)},
}
_NEEDED = ("filename", "class", *_CORNERS)
_WITHOUT_HEADER = ("filename", *_CORNERS, "class")
_MARKS = re.compile(
    rb'\bx[_ ]?min\b|\bx1\W+y1\b|\.(jpe?g|png|bmp|gif|tiff?|webp)"?(\s*[,;\t]\s*"?-?[\d.]+"?){4}\s*[,;\t]',
    re.IGNORECASE,
)
_SCORE_COLUMN = re.compile(rb"\A[^\r\n]*\b(score|conf|confidence)\b", re.IGNORECASE)
_MAX_TITLE_LINES = 20


class _Row(NamedTuple):
    line: int
    name: str
    box: Sequence[float]
    difficult: bool


def find(tree: FileTree) -> list[str]:
    """Tables with an `xmin` column, or with four numbers after an image's name."""
    return [file for file in tree.files(".csv", ".tsv") if starts_like(file, _MARKS)]


def read(files: Sequence[str], tree: FileTree, draft: Draft) -> None:
    parsed = []
    labels = [file for file in files if not starts_like(file, _SCORE_COLUMN)] or files
    draft.leave_out(set(files) - set(labels), "has scores, so it holds a detector's results")
    for file in labels:
        with draft.collecting_errors():
            images, rows, splits = _parse(file, draft)
            if os.path.basename(file) == "_annotations.csv" and images:
                images += _without_rows(file, rows, tree, draft)
            parsed += [(listing, rows) for listing in _by_split(file, images, splits)]
    add_listings([listing for listing, _ in parsed], tree, draft)
    for listing, rows in sorted(parsed, key=lambda item: split_rank(item[0].split)):
        for image, position in zip(listing.images, listing.positions, strict=True):
            for row in rows.get(image.file_name, ()):
                draft.add_object(position, row.box, draft.classes.label(row.name), row.line, row.difficult)


def _by_split(file: str, images: list[ListedImage], splits: dict[str, set[str]]) -> list[Listing]:
    """A column declares the splits if it names a usual one, since a `set` could be anything."""
    if not any(map(exact_split, set().union(*splits.values()))):
        return [Listing(file, images)]
    split_of = {}
    for image, written in splits.items():
        split_of[image], *others = sorted({exact_split(name) or name for name in written})
        if others:
            cause = f"puts {excerpt(image)} in both {excerpt(split_of[image])} and {excerpt(others[0])}"
            raise DatasetError.in_file(file, f"{cause}; divide the images, not the rows")
    by_split = group_by(lambda image: split_of.get(image.file_name), images)
    return [Listing(file, own, split) for split, own in by_split.items()]


def _without_rows(file: str, rows: dict[str, list[_Row]], tree: FileTree, draft: Draft) -> list[ListedImage]:
    """Roboflow exports only images that someone has labelled, so one beside its file that has no row is empty."""
    listed = {name_key(part) for name in rows for part in (name, *path_parts(unquote(name)))}
    home = folder_of(file)
    beside = (os.path.basename(image) for image in images_under(home, tree.images) if folder_of(image) == home)
    if names := [name for name in beside if listed.isdisjoint(map(name_key, (name, stem(name))))]:
        draft.report(
            file, f"has no row for {len(names):,} of its images, such as {excerpt(names[0])}: they are background"
        )
    return [ListedImage(None, name) for name in names]


def _parse(file: str, draft: Draft) -> tuple[list[ListedImage], dict[str, list[_Row]], dict[str, set[str]]]:
    """The images, and by their names the rows and what the split column says."""
    images: list[ListedImage] = []
    splits: dict[str, set[str]] = {}
    rows: dict[str, list[_Row]] = {}
    for line, cells in _records(file):
        try:
            if not (name := cells["filename"]):
                raise ValueError("a row has no file name")
            if name not in rows:
                rows[name] = []
                images.append(ListedImage(None, name))
                with suppress(ValueError, KeyError):
                    images[-1].width, images[-1].height = _number(cells, "width"), _number(cells, "height")
            if split := cells.get("split"):
                splits.setdefault(name, set()).add(split)
            if cells["class"]:
                rows[name].append(_Row(line, cells["class"], _box(cells), is_true(cells.get("difficult", ""))))
            elif any(cells[corner] for corner in _CORNERS):  # A name alone is an image without objects.
                raise ValueError("a row has a box, but no class")
        except ValueError as error:
            draft.report(file, str(error), line, fatal=True)
    return images, rows, splits


def _box(cells: dict[str, str]) -> Sequence[float]:
    values = [_number(cells, corner) for corner in _CORNERS]
    if "x3" not in cells:
        return values
    return around_points(values + [_number(cells, corner) for corner in _FURTHER_CORNERS if cells.get(corner)])


def _records(file: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows that are not blank, each with its line and its cells by column."""
    text = read_text(file, MAX_CSV_BYTES)
    delimiter, first_line, header = _find_header(file, text)
    columns = _columns(header)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if reader.line_num < first_line or not any(cells) or cells == header:  # Joined files repeat the header.
                continue
            if any(cells[len(header) :]):
                cause = f"a row has {len(cells)} cells, but the table has {len(header)} columns"
                raise DatasetError.in_file(file, cause, reader.line_num)
            cells += [""] * (len(header) - len(cells))
            yield reader.line_num, {name: cells[position] for name, position in columns.items()}
    except csv.Error as error:
        raise DatasetError.in_file(file, f"is broken CSV: {error}", reader.line_num) from error


def _find_header(file: str, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, the line where the table starts, and its header, which may be the implied one."""
    titled = set()  # the delimiters by which an earlier line has a title for every column
    lines = text[: 1 << 16].splitlines()[:_MAX_TITLE_LINES]
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if "xmin" in (columns := _columns(cells)) and len(cells) > 1:
                if missing := [name for name in _NEEDED if name not in columns]:
                    raise DatasetError.in_file(file, f"has no column named `{missing[0]}`", number)
                return delimiter, number, cells
            if len(cells) == len(_WITHOUT_HEADER) and delimiter not in titled:
                if suffix(cells[0]) in IMAGE_SUFFIXES:
                    if _end_in_corners(csv.reader(lines[number - 1 :], delimiter=delimiter, skipinitialspace=True)):
                        cause = "has no header, and the class could be the first number of a row or the last"
                        raise DatasetError.in_file(file, f"{cause}; add a line that names {', '.join(_NEEDED)}")
                    return delimiter, number, list(_WITHOUT_HEADER)
                if all(cells):  # Other titles, such as x, y, w and h, mean other numbers.
                    titled.add(delimiter)
    raise DatasetError.in_file(file, f"has no header with the columns {', '.join(_NEEDED)}")


def _end_in_corners(rows: Iterable[list[str]]) -> bool:
    """Whether the last four cells of every row with an object make a box."""
    with suppress(ValueError):
        boxes = [map(float, row[2:]) for row in rows if row and row[-1]]
        return bool(boxes) and all(x1 < x2 and y1 < y2 for x1, y1, x2, y2 in boxes)
    return False


def _columns(header: list[str]) -> dict[str, int]:
    titles = [re.sub(r"[\s_-]", "", cell).lower() for cell in header]
    found = {name: [titles.index(own) for own in spellings if own in titles] for name, spellings in _TITLES.items()}
    return {name: positions[0] for name, positions in found.items() if positions}


def _number(cells: dict[str, str], column: str) -> float:
    text = cells[column]
    if "," in text and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"`{column}` is {text!r}, where the comma could mark thousands or decimals; use a point")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"`{column}` must be a number, but is {excerpt(text)}") from None
