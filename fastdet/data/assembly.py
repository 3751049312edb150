"""From a reader's draft to records: open each image's header, put boxes in its pixels, and drop the empty ones."""

import json

import numpy as np
from numpy.typing import NDArray

from fastdet.data.draft import Draft
from fastdet.data.files import progress
from fastdet.data.images import ImageHeader, read_header
from fastdet.data.problems import DatasetError
from fastdet.data.records import PackedStrings, Split

Boxes = NDArray[np.float64]


def build_records(draft: Draft) -> Split:
    """All the draft's images as one split. What was mended or is broken goes to `draft.problems`."""
    headers = _inspect_images(draft)
    objects = draft.objects[np.argsort(draft.objects["image"], kind="stable")]
    objects = _drop(draft, objects, ~_has_area(objects["box"]), "is empty or inverted")
    sizes = np.tile(headers[:, :2], 2)[objects["image"]]
    boxes = objects["box"].copy()
    if draft.coordinates == "fractions":
        boxes *= sizes
    elif draft.coordinates == "pixels from 1":
        boxes[:, :2] -= 1
    clipped = boxes.clip(0, sizes).astype(np.float32)
    inside = _has_area(clipped)
    objects, clipped = _drop(draft, objects, ~inside, "lies outside its image"), clipped[inside]
    box_areas = (clipped[:, 2:] - clipped[:, :2]).prod(axis=1)
    ids = (index + 1 if image.image_id is None else image.image_id for index, image in enumerate(draft.images))
    return Split(
        classes=tuple(draft.classes.names),
        category_ids=None,
        paths=PackedStrings.pack(image.path for image in draft.images),
        image_ids=PackedStrings.pack(map(json.dumps, ids)),
        widths=headers[:, 0].copy(),
        heights=headers[:, 1].copy(),
        offsets=np.searchsorted(objects["image"], np.arange(len(draft.images) + 1)),
        boxes=clipped,
        labels=objects["label"].copy(),
        ignore=objects["difficult"] | objects["crowd"],
        crowd=objects["crowd"].copy(),
        area=np.where(objects["area"] > 0, objects["area"], box_areas).astype(np.float32),
    )


def _inspect_images(draft: Draft) -> NDArray[np.int64]:
    headers = []
    for image in progress(draft.images, "Checking images"):
        try:
            headers.append(read_header(image.path))
        except DatasetError as error:
            draft.problems += error.problems
            headers.append(ImageHeader(1 << 30, 1 << 30, 1))
    return np.array(headers, dtype=np.int64).reshape(-1, 3)


def _has_area(boxes: NDArray[np.floating]) -> NDArray[np.bool_]:
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def _drop(draft: Draft, objects: NDArray[np.void], dropped: NDArray[np.bool_], cause: str) -> NDArray[np.void]:
    for row in objects[dropped]:
        image = draft.images[row["image"]]
        corners = ", ".join(f"{value:g}" for value in row["box"])
        place = "" if image.image_id is None else f" of image {image.image_id!r}"
        box = f"the {draft.classes.names[row['label']]!r} box with corners ({corners}){place}"
        draft.report(image.annotation_file, f"{box} {cause}; dropped", int(row["line"]) or None)
    return objects[~dropped]
