"""COCO JSON: one file per split, or one for all."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from fastdet.data.class_names import class_key
from fastdet.data.files import FileTree, folder_of, name_key, stem
from fastdet.data.problems import excerpt
from fastdet.data.readers.coco_files import CocoFile, CocoImage, Id, parse_coco_file
from fastdet.data.readers.draft import OBJECT_ROW, Draft, DraftImage, split_for_the_rest
from fastdet.data.readers.pairing import without_masks
from fastdet.data.readers.references import ImageIndex
from fastdet.data.splits.names import STANDARD_SPLITS, split_rank

_SKIPPED, _UNKNOWN = -1, -2
_IMAGE_FOLDERS = ("data", "image", "images", "img", "imgs", "jpegimages")

Located = list[tuple[CocoImage, str, str | None]]  # with its path and split


def read_coco(tree: FileTree, paths: Sequence[str]) -> Draft:
    draft = Draft("coco")
    files = []
    for path in paths:
        with draft.collecting_errors():
            if file := parse_coco_file(path, tree, draft):
                files.append(file)
    files.sort(key=lambda file: split_rank(file.split))
    uses = [Counter(map(attrgetter("category_id"), file.annotations)) for file in files]
    not_classes = _unused_parents(files, uses)
    matches = _match_names(files, tree)
    located = [_locate_images(file, found, tree, draft) for file, found in zip(files, matches, strict=True)]
    rest = split_for_the_rest({split for images in located for _, _, split in images if split})
    described: dict[str, int] = {}
    for file, images, own_uses in zip(files, located, uses, strict=True):
        labels, ids = _read_categories(file, own_uses, not_classes, draft)
        _add_objects(file, _add_images(file, images, rest, described, draft), labels, draft)
        for split in {split or rest for _, _, split in images}:
            if split:
                draft.category_ids[split] = ids | draft.category_ids.get(split, {})
    return draft


def _unused_parents(files: list[CocoFile], uses: list[Counter[Id]]) -> set[str]:
    """Categories that only group others, as the first of every Roboflow export does."""
    parents, used = set(), set()
    for file, own_uses in zip(files, uses, strict=True):
        used_ids = set(map(str, own_uses))
        for category in file.categories:
            name, parent = class_key(str(category.name)), class_key(str(category.supercategory or ""))
            if parent != name:
                parents.add(parent)
            if str(category.id) in used_ids:
                used.add(name)
    return parents - used


def _read_categories(
    file: CocoFile, uses: Counter[Id], not_classes: set[str], draft: Draft
) -> tuple[dict[str, int], dict[int, Id]]:
    """Labels by category id as text, since files mix `1` and `"1"`, and the id to export for each label."""
    labels: dict[str, int] = {}
    ids: dict[int, Id] = {}
    used_ids = set(map(str, uses))
    for category in sorted(file.categories, key=lambda category: (len(str(category.id)), str(category.id))):
        name = str(category.name)
        if class_key(name) in not_classes:
            continue
        label = draft.classes.label(name.strip() or str(category.id))
        if labels.setdefault(str(category.id), label) != label:
            draft.report(file.path, f"two categories have the id {category.id!r}", fatal=True)
        if label not in ids or (str(category.id) in used_ids and str(ids[label]) not in used_ids):
            ids[label] = category.id
    for category_id, count in uses.items():
        if str(category_id) not in labels:
            cause = f"{count:,} annotations have the unknown class {category_id!r}, which `categories` does not list"
            draft.report(file.path, cause, fatal=True)
    return labels, ids


def _match_names(files: list[CocoFile], tree: FileTree) -> Iterator[list[list[str]]]:
    """For each file and image, the paths that its name could mean.

    Splits often number their images alike, so another split's namesake must not stand in for a missing image.
    """
    index = ImageIndex(without_masks(tree.images))
    matches = [[index.find(image.file_name) for image in file.images] for file in files]
    at_home = [
        {path for found in own for path in found if tree.split_of(path) == file.split} if file.split else set()
        for file, own in zip(files, matches, strict=True)
    ]
    claimed = set().union(*at_home)
    for file, own, home in zip(files, matches, at_home, strict=True):
        if home:
            yield [[path for path in found if path in home or tree.split_of(path) is None] for found in own]
        elif file.split in STANDARD_SPLITS:
            yield [[path for path in found if path not in claimed] for found in own]
        else:
            yield own


def _locate_images(file: CocoFile, matches: list[list[str]], tree: FileTree, draft: Draft) -> Located:
    home = os.path.join(folder_of(file.path), "")

    @cache
    def closeness(folder: str) -> tuple[bool, ...]:
        path, name = os.path.join(folder, ""), name_key(os.path.basename(folder))
        named = name_key(stem(file.path)).endswith(name)
        # Masks, previews and predictions repeat the images' names in folders of their own.
        usual = path == home or name in _IMAGE_FOLDERS
        return tree.split_of(path) == file.split, named, path.startswith(home), usual

    located, missing = [], []
    for image, found in zip(file.images, matches, strict=True):
        if len(found) > 1:
            best = max(closeness(folder_of(path)) for path in found)
            found = [path for path in found if closeness(folder_of(path)) == best]
        if not found and os.path.isfile(path := os.path.join(home, image.file_name)):
            found = [os.path.abspath(path)]
        if len(found) > 1:
            draft.report(file.path, f"{excerpt(image.file_name)} could be {found[0]} or {found[1]}", fatal=True)
        elif found:
            located.append((image, found[0], file.split or tree.split_of(found[0])))
        else:
            missing.append(image.file_name)
    if missing and len(missing) == len(file.images):
        # COCO ships the annotations of all splits together, and users fetch the images of some.
        draft.report(file.path, f"none of its images, such as {excerpt(missing[0])}, is under {tree.root}; skipped")
    else:
        for name in missing:
            draft.report(file.path, f"its image {name[-200:]!r} is not under {tree.root}", fatal=True)
    return located


def _add_images(
    file: CocoFile, images: Located, rest: str | None, described: dict[str, int], draft: Draft
) -> dict[str, int]:
    """Positions in the draft by image id. An image that an earlier file described only joins this one's split."""
    ids = Counter(str(image.id) for image in file.images)
    for image_id, count in ids.items():
        if count > 1:
            draft.report(file.path, f"{count} images have the id {excerpt(image_id)}", fatal=True)
    positions = dict.fromkeys(ids, _SKIPPED)
    names = {path: image.file_name for image, path, _ in reversed(images)}
    first_own, repeated, unplaced = len(draft.images), 0, []
    for image, path, own_split in images:
        split, position = own_split or rest, described.get(path)
        if position is not None and position >= first_own:
            positions[str(image.id)] = position
            if names[path] == image.file_name:
                draft.report(file.path, f"lists {path} more than once; its boxes are merged")
            else:
                both = f"{excerpt(names[path])} and {excerpt(image.file_name)}"
                draft.report(file.path, f"only one of its images {both} is here: {path}", fatal=True)
        elif position is not None:
            repeated += 1
            draft.add_to_splits(position, [own_split] if own_split else [])
        elif split is None:
            unplaced.append(path)
        else:
            entry = DraftImage(path, file.path, (image.width or 0, image.height or 0), image.id)
            positions[str(image.id)] = described[path] = draft.add_image(entry, [split])
    draft.report_skipped(unplaced, "is in no split")
    if repeated:
        draft.report(file.path, f"{repeated:,} of its images are in an earlier file too, whose boxes they keep")
    return positions


def _add_objects(file: CocoFile, positions: dict[str, int], labels: dict[str, int], draft: Draft) -> None:
    annotations = file.annotations

    def look_up(field: str, table: dict[str, int]) -> NDArray[np.float64]:
        keys = map(str, map(attrgetter(field), annotations))
        return np.fromiter(map(table.get, keys, itertools.repeat(_UNKNOWN)), np.float64, len(annotations))

    rows = np.zeros(len(annotations), OBJECT_ROW)
    rows["image"], rows["label"] = look_up("image_id", positions), look_up("category_id", labels)
    values = itertools.chain.from_iterable(map(attrgetter("bbox"), annotations))
    rows["box"] = np.fromiter(values, np.float64, 4 * len(annotations)).reshape(-1, 4)
    with np.errstate(over="ignore", invalid="ignore"):  # What is not finite is reported with the other boxes.
        rows["box"][:, 2:] += rows["box"][:, :2]
    rows["area"] = [annotation.area or 0.0 for annotation in annotations]
    rows["crowd"] = [bool(annotation.iscrowd) for annotation in annotations]
    rows["ignore"] = [bool(annotation.ignore) for annotation in annotations]
    orphans = Counter(annotations[row].image_id for row in np.flatnonzero(rows["image"] == _UNKNOWN))
    for image_id, count in orphans.items():
        draft.report(
            file.path, f"{count:,} annotations are of image {image_id!r}, which `images` does not list; skipped"
        )
    draft.add_objects(rows[(rows["image"] >= 0) & (rows["label"] >= 0)])
