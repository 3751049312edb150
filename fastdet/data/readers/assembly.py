"""From a reader's draft to records: check each image, put its boxes in its pixels, and drop the empty ones."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdet.data.class_names import class_key
from fastdet.data.files import MAX_ANNOTATION_BYTES, FileTree, progress, read_lines, stem
from fastdet.data.images.decoding import ImageHeader, Orientation, inspect_image
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.draft import Draft
from fastdet.data.readers.lists import find_class_lists
from fastdet.data.records import PackedStrings, Split

Boxes = NDArray[np.float64]
Rows = NDArray[np.void]

# Images are decoded whole until either budget is spent, which takes about a second; the rest show header and end.
DECODED_IMAGES = 2000
DECODED_PIXELS = 500_000_000

REPEATED = "repeats an earlier box"

# Tools disagree by a pixel on where an image ends, which is not worth a report.
_UNREPORTED_OVERHANG = 2
_MAX_COORDINATE = 1e9
_UNREADABLE = ImageHeader(0, 0, Orientation())


def build_records(draft: Draft, tree: FileTree) -> tuple[Split, dict[int, int], Counter[str]]:
    """All the draft's images as one split, the class of each of its labels, and why boxes were left out.

    What was mended or is broken goes to `draft.problems`.
    """
    headers = list(_inspect_images(draft))
    sizes = np.array([header[:2] for header in headers], dtype=np.int64).reshape(-1, 2)
    rows = draft.objects[np.argsort(draft.objects["image"], kind="stable")]
    left_out = Counter({reason: int((rows["image"] == code).sum()) for reason, code in draft.box_reasons.items()})
    rows = rows[np.searchsorted(rows["image"], 0) :]
    names, class_of_label = _settle_classes(draft, tree, rows)

    def keep(kept: NDArray[np.bool_], reason: str, *, fatal: bool = False) -> Rows:
        left_out[reason] += int((~kept).sum())
        _report_boxes(draft, rows[~kept], reason if fatal else f"{reason}; dropped", fatal=fatal)
        return rows if kept.all() else rows[kept]

    is_finite = np.asarray((np.abs(rows["box"]) < _MAX_COORDINATE).all(axis=1))
    rows = keep(is_finite, "has a coordinate that is not a usable number", fatal=True)
    rows = keep(_has_area(rows["box"]), "is empty or inverted")
    if draft.format != "yolo" and len(rows) and rows["box"].max() < 1.5 and (rows["box"] % 1).any():
        _report_boxes(draft, rows[:1], "is in fractions of the image, like all others; pixels are needed", fatal=True)
    is_readable = sizes[rows["image"].astype(np.int64), 0] > 0
    rows, left_out["its image cannot be read"] = rows[is_readable], int((~is_readable).sum())

    limits = np.tile(sizes, 2)[rows["image"].astype(np.int64)]
    boxes = rows["box"] * limits if draft.format == "yolo" else rows["box"].copy()
    if draft.format == "voc":
        boxes[:, :2] -= 1
    _fit_declared_sizes(draft, headers, rows, boxes)
    clipped = boxes.clip(0, limits).astype(np.float32)
    inside = _has_area(clipped)
    overhangs = inside & (np.abs(boxes - clipped) > _UNREPORTED_OVERHANG).any(axis=1)
    _report_boxes(draft, rows[overhangs], "reaches past its image; clipped")
    rows, clipped = keep(inside, "lies outside its image"), clipped[inside]
    labels = np.array([class_of_label.get(label, -1) for label in range(len(draft.classes.spellings))], np.int64)
    labels = labels[rows["label"].astype(np.int64)]
    is_first = _first_of_twins([rows["image"], labels, rows["ignore"], rows["crowd"], *clipped.T])
    rows, clipped, labels = keep(is_first, REPEATED), clipped[is_first], labels[is_first]

    ids = (index + 1 if image.image_id is None else image.image_id for index, image in enumerate(draft.images))
    has_own_area = (rows["area"] > 0) & (rows["area"] < _MAX_COORDINATE)
    records = Split(
        classes=names,
        category_ids=None,
        paths=PackedStrings.pack(image.path for image in draft.images),
        image_ids=PackedStrings.pack(str(own) if isinstance(own, int) else json.dumps(own) for own in ids),
        widths=sizes[:, 0].copy(),
        heights=sizes[:, 1].copy(),
        offsets=np.searchsorted(rows["image"], np.arange(len(draft.images) + 1)),
        boxes=clipped,
        labels=labels,
        ignore=(rows["ignore"] + rows["crowd"]) > 0,
        crowd=rows["crowd"] > 0,
        area=np.where(has_own_area, rows["area"], (clipped[:, 2:] - clipped[:, :2]).prod(axis=1)).astype(np.float32),
    )
    return records, class_of_label, left_out


def _inspect_images(draft: Draft) -> Iterator[ImageHeader]:
    pixels = 0
    for count, image in enumerate(progress(draft.images, "Checking images")):
        try:
            header = inspect_image(image.path, decode=count < DECODED_IMAGES and pixels < DECODED_PIXELS)
        except DatasetError as error:
            draft.problems += error.problems
            header = _UNREADABLE
        if header.defect:
            draft.report(image.path, header.defect)
        pixels += header.width * header.height
        yield header


def _settle_classes(draft: Draft, tree: FileTree, rows: Rows) -> tuple[tuple[str, ...], dict[int, int]]:
    spellings, used = draft.classes.spellings, np.unique(rows["label"]).astype(np.int64).tolist()
    if len(set(map(class_key, spellings))) < len(spellings):
        label_maps = [file for file in tree.files(".txt", ".pbtxt") if re.search("label_?map", stem(file), re.I)]
        for file in (*find_class_lists(tree), *label_maps):
            with draft.collecting_errors():
                # CVAT writes `K:128,0,0::`, and TensorFlow and VoTT `name: 'K'`.
                lines = [line for _, line in read_lines(file, MAX_ANNOTATION_BYTES)]
                draft.classes.keep_apart(part.strip(" '\"") for line in lines for part in (line, *line.split(":")))
    # Undeclared classes are sorted, since the order of first appearance would change with the files' names.
    classes = draft.classes.settle(used, (lambda name: name.zfill(10)) if draft.format == "yolo" else class_key)
    for first, *others in classes:
        for label in others:
            cause = f"{excerpt(spellings[label])} is read as the class {excerpt(spellings[first])}"
            draft.report(tree.root, f"{cause}; to keep them apart, declare both, for example in a classes.txt")
    names = tuple(spellings[labels[0]] for labels in classes)
    return names, {label: position for position, labels in enumerate(classes) for label in labels}


def _first_of_twins(columns: list[NDArray[Any]]) -> NDArray[np.bool_]:
    """Which rows repeat no earlier one. Sorting whole rows is slow, so a checksum picks the few that might."""
    checksums = sum(column * np.float64(np.pi + number) ** 2 for number, column in enumerate(columns))
    _, groups, counts = np.unique(checksums, return_inverse=True, return_counts=True)
    suspects = np.flatnonzero(~(is_first := counts[groups] == 1))
    firsts = np.unique(np.column_stack([column[suspects] for column in columns]), axis=0, return_index=True)[1]
    is_first[suspects[firsts]] = True
    return np.asarray(is_first)


def _fit_declared_sizes(draft: Draft, headers: list[ImageHeader], rows: Rows, boxes: Boxes) -> None:
    """Where an annotation declares another size than the upright image has, move its boxes onto that image."""
    offsets = np.searchsorted(rows["image"], np.arange(len(headers) + 1))
    for index, (image, header) in enumerate(zip(draft.images, headers, strict=True)):
        real, declared = (header.width, header.height), image.declared_size
        if declared == real or header is _UNREADABLE or not all(1 <= side < _MAX_COORDINATE for side in declared):
            continue
        own = slice(offsets[index], offsets[index + 1])
        if header.orientation.transpose and declared == real[::-1]:
            boxes[own] = _turn_upright(boxes[own], header)
            outcome = "boxes turned with its EXIF orientation"
        elif _drawn_before_resizing(boxes[own], declared, real):
            boxes[own] *= np.tile(np.divide(real, declared), 2)
            rows["area"][own] = np.nan
            outcome = "boxes scaled to it"
        else:
            outcome = "boxes kept as written"
        sizes = f"declares {declared[0]:g}x{declared[1]:g}, but {image.path} is {real[0]}x{real[1]}"
        draft.report(image.label_file or image.path, f"{sizes}; {outcome}")


def _turn_upright(boxes: Boxes, header: ImageHeader) -> Boxes:
    turned = boxes[:, [1, 0, 3, 2]]
    if header.orientation.flip_x:
        turned[:, [0, 2]] = header.width - turned[:, [2, 0]]
    if header.orientation.flip_y:
        turned[:, [1, 3]] = header.height - turned[:, [3, 1]]
    return turned


def _drawn_before_resizing(boxes: Boxes, declared: tuple[float, float], real: tuple[int, int]) -> bool:
    """Whether the image was resized after labelling, rather than its size written down wrongly."""
    extent = boxes[:, 2:].max(axis=0, initial=0) - _UNREPORTED_OVERHANG
    if declared == real[::-1] or (extent > declared).any():
        return False
    same_shape = abs(declared[0] * real[1] / (declared[1] * real[0]) - 1) < 0.01
    return same_shape or bool((extent > real).any())


def _has_area(boxes: NDArray[np.floating]) -> NDArray[np.bool_]:
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def _report_boxes(draft: Draft, rows: Rows, cause: str, *, fatal: bool = False) -> None:
    for box, index, label, line in zip(
        *(rows[name].tolist() for name in ("box", "image", "label", "line")), strict=True
    ):
        image = draft.images[int(index)]
        corners = ", ".join(f"{value:g}" for value in box)
        place = "" if image.image_id is None else f" of image {image.image_id!r}"
        subject = f"the {excerpt(draft.classes.spellings[int(label)])} box with corners ({corners}){place}"
        draft.report(image.label_file or image.path, f"{subject} {cause}", int(line) or None, fatal=fatal)
