"""COCO JSON: one file per split, or one for all."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter

import msgspec
import numpy as np
from numpy.typing import NDArray

from fastdet.data.class_names import class_key
from fastdet.data.files import FileTree, folder_of, group_by, loose_stem, starts_like, stem
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.documents import parse_json
from fastdet.data.readers.draft import OBJECT_ROW, Draft
from fastdet.data.readers.listings import Id, ListedImage, Listing, add_listings
from fastdet.data.readers.segmentations import around_segmentation
from fastdet.data.readers.shapes import around_turned
from fastdet.data.splits.names import exact_split, split_rank

MAX_JSON_BYTES = 2 << 30

_KEYS = re.compile(rb'\A[^\[{]*\{.*?"(images|annotations)"\s*:\s*\[', re.DOTALL)
_RESULTS = re.compile(rb'\A\s*\[\s*(\]|\{[^{}]*"(score|segmentation)")')  # a detector's, often named after their split
_OTHER_TASKS = ("captions", "image_info", "labels_", "panoptic", "person_keypoints", "stuff")


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | None = None
    ignore: bool | None = None
    attributes: msgspec.Raw = msgspec.Raw()


class _Outline(msgspec.Struct, gc=False):
    segmentation: msgspec.Raw = msgspec.Raw()


class _Outlines(msgspec.Struct):
    """Most of a file's bytes and rarely needed, so they are parsed apart."""

    annotations: list[_Outline]


class _CvatAttributes(msgspec.Struct):
    rotation: float = 0


class _Category(msgspec.Struct, frozen=True):
    id: Id
    name: str | int
    supercategory: str | int | None = None


class _Document(msgspec.Struct):
    images: list[ListedImage] | None = None
    annotations: list[_Annotation] | None = None
    categories: list[_Category] | None = None


def find(tree: FileTree) -> list[str]:
    """JSON with a list of `images` or `annotations`, or named as such, but not the captions beside `instances_*`."""
    files = tree.files(".json")
    files = [file for file in files if len(files) == 1 or loose_stem(file) not in tree.image_stems]
    with_instances = {folder_of(file) for file in files if stem(file).startswith("instances")}
    return [
        file
        for file in files
        if not (folder_of(file) in with_instances and stem(file).startswith(_OTHER_TASKS))
        and (
            (
                (re.match("instances|_annotations.coco", stem(file)) or exact_split(stem(file)))
                and not starts_like(file, _RESULTS)
            )
            or starts_like(file, _KEYS, 16 << 20)
        )
    ]


def read(files: Sequence[str], tree: FileTree, draft: Draft) -> None:
    parsed = []
    for file in files:
        with draft.collecting_errors():
            document = parse_json(file, MAX_JSON_BYTES, _Document, "COCO")
            if document.images is None or document.annotations is None:
                draft.leave_out([file], "is not COCO JSON with `images` and `annotations`")
            else:
                parsed.append((Listing(file, document.images), document.annotations, document.categories or []))
    add_listings([listing for listing, _, _ in parsed], tree, draft)
    parsed.sort(key=lambda item: split_rank(item[0].split))
    # Ids compare as text, since files mix `1` and `"1"`.
    uses = [set(map(str, set(map(attrgetter("category_id"), annotations)))) for _, annotations, _ in parsed]
    used = {own for (_, _, listed), ids in zip(parsed, uses, strict=True) for own in listed if str(own.id) in ids}
    for (listing, annotations, categories), own_uses in zip(parsed, uses, strict=True):
        classes = _classes(categories, used)
        names = (str(category.name).strip() or str(category.id) for category in classes)
        ids = dict(zip(draft.classes.declare(names), (category.id for category in classes), strict=True))
        for split in listing.splits:
            draft.category_ids[split] = ids | draft.category_ids.get(split, {})
        labels = {str(category_id): label for label, category_id in ids.items()}
        for kind, entries in (("categories", classes), ("images", listing.images)):
            for entry_id, count in Counter(str(entry.id) for entry in entries).items():
                if count > 1:
                    draft.report(listing.file, f"{count} {kind} have the id {excerpt(entry_id)}", fatal=True)
        for unknown in sorted(own_uses - labels.keys()):
            cause = f"annotations have the unknown class {unknown}"
            draft.report(listing.file, f"{cause}, which `categories` does not list", fatal=True)
        with draft.collecting_errors():
            _add_objects(listing, annotations, labels, draft)


def _classes(categories: list[_Category], used: set[_Category]) -> list[_Category]:
    """In the order of their ids, less the unused ones that only group or repeat others, as Roboflow's first does."""
    listed = list(dict.fromkeys(categories))
    names = Counter(str(own.name) for own in listed)
    children = group_by(lambda own: class_key(str(own.supercategory or "")), listed)
    kept = (
        own
        for own in listed
        if own in used or (names[str(own.name)] == 1 and children.get(class_key(str(own.name)), [own]) == [own])
    )
    return sorted(kept, key=lambda own: (len(str(own.id)), str(own.id)))


def _add_objects(listing: Listing, annotations: list[_Annotation], labels: dict[str, int], draft: Draft) -> None:
    def look_up(field: str, table: dict[str, int], default: int) -> NDArray[np.float64]:
        keys = list(map(attrgetter(field), annotations))
        return np.fromiter(map({key: table.get(str(key), default) for key in set(keys)}.get, keys), np.float64)

    outlines = cache(lambda: parse_json(listing.file, MAX_JSON_BYTES, _Outlines, "COCO").annotations)
    for number, annotation in enumerate(annotations):
        if len(bbox := annotation.bbox or ()) != 4 or annotation.attributes or not any(bbox):
            try:
                annotation.bbox = _unusual_bbox(annotation, None if any(bbox) else outlines()[number])
            except ValueError as error:
                raise DatasetError.in_file(listing.file, f"`annotations[{number}]` {error}") from error
    positions = dict(zip((str(image.id) for image in listing.images), listing.positions, strict=True))
    unlisted = draft.no_image("`images` does not list its image")
    rows = np.zeros(len(annotations), OBJECT_ROW)
    rows["image"], rows["label"] = look_up("image_id", positions, unlisted), look_up("category_id", labels, -1)
    values = itertools.chain.from_iterable(map(attrgetter("bbox"), annotations))
    rows["box"] = np.fromiter(values, np.float64, 4 * len(annotations)).reshape(-1, 4)
    with np.errstate(over="ignore", invalid="ignore"):  # What is not finite is reported with the other boxes.
        rows["box"][:, 2:] += rows["box"][:, :2]
    rows["area"] = [annotation.area or 0.0 for annotation in annotations]
    rows["crowd"] = [bool(annotation.iscrowd) for annotation in annotations]
    rows["ignore"] = [bool(annotation.ignore) for annotation in annotations]
    for image, count in Counter(annotations[row].image_id for row in np.flatnonzero(rows["image"] == unlisted)).items():
        cause = f"{count:,} annotations are of image {image!r}, which `images` does not list; skipped"
        draft.report(listing.file, cause)
    draft.add_objects(rows[rows["label"] >= 0])


def _unusual_bbox(annotation: _Annotation, outline: _Outline | None) -> tuple[float, ...]:
    """The box of an annotation that has only a segmentation, or that CVAT has rotated."""
    if len(bbox := annotation.bbox or ()) not in (0, 4):
        raise ValueError(f"has a `bbox` of {len(bbox)} numbers, not 4")
    box = around_segmentation(outline.segmentation) if outline else None
    if box is None and not bbox:
        raise ValueError("has neither a `bbox` nor a `segmentation`")
    with suppress(ValueError, msgspec.DecodeError):  # A user's own attribute of this name may hold words.
        if not box and (
            degrees := msgspec.json.decode(annotation.attributes, type=_CvatAttributes, strict=False).rotation
        ):
            box = around_turned((bbox[0], bbox[1], bbox[0] + bbox[2], bbox[1] + bbox[3]), degrees)
    return (box[0], box[1], box[2] - box[0], box[3] - box[1]) if box else bbox
