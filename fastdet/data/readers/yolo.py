"""YOLO text: a file of rows per image, with class names from a YAML file or from a list beside the labels."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from fastdet.data.files import MAX_ANNOTATION_BYTES, FileTree, folder_of, progress, read_lines, stem, suffix
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.draft import Draft, DraftImage
from fastdet.data.readers.lists import assign_splits, find_split_lists
from fastdet.data.readers.pairing import loose_stem, pair_by_stem
from fastdet.data.readers.yolo_description import Description, label_folder

# Rows are fractions of the image. Tools overshoot 1 a little; beyond this they can only be pixels or percentages.
_MAX_FRACTION = 1.5
_CLASS_LIST_STEMS = frozenset({"classes", "_classes", "class_names", "labels", "predefined_classes"})

Labels = dict[float, int]  # by the class id of a row


def read_yolo(root: str, description_file: str | None) -> Draft:
    draft = Draft("yolo")
    description = Description.read(description_file) if description_file else None
    if description and description.sources:
        splits_by_image = draft.settle_splits(description.splits_by_image(root, draft))
        pairs = _pair_by_convention(list(splits_by_image), draft)
        class_lists = []
    else:
        tree = FileTree(root)
        lists = find_split_lists(tree)
        pairs, unlabelled = pair_by_stem(_label_files([tree], lists), tree.images, draft)
        splits_by_image = assign_splits(tree, lists, [*pairs, *_backgrounds(tree, pairs, unlabelled, draft)], draft)
        class_lists = [file for file in tree.files(".txt", ".names", ".labels") if _is_class_list(file)]

    declared = _number(description.names, draft) if description else None
    if declared is None and not class_lists:
        draft.report(root, "has no YAML file with `names` and no classes.txt; classes are named by their ids")
        declared = _number_by_id(list(pairs.values()), draft)
    list_labels = _class_list_reader(class_lists, draft)
    has_keypoints = description is not None and description.has_keypoints
    for image, splits in progress(splits_by_image.items(), "Reading annotations"):
        file = pairs.get(image)
        index = draft.add_image(DraftImage(image, file or image), splits)
        if file:
            with draft.collecting_errors():
                _read_labels(file, index, list_labels(file) if declared is None else declared, has_keypoints, draft)
    for split, members in draft.members.items():
        if not any(draft.images[index].path in pairs for index in members):
            draft.report(draft.images[members[0]].path, f"has no label file, nor has any other image of `{split}`")
    return draft


def _is_class_list(file: str) -> bool:
    return suffix(file) != ".txt" or stem(file).lower() in _CLASS_LIST_STEMS


def _label_files(trees: Sequence[FileTree], lists: Sequence[str] = ()) -> list[str]:
    texts = [file for tree in trees for file in tree.files(".txt") if not (file in lists or _is_class_list(file))]
    notices = {file for file in texts if stem(file).lower().startswith(("readme", "licen"))}
    # `license_plate_1.txt` is no licence if there is a `license_plate_1.jpg`.
    image_stems = {loose_stem(image) for tree in trees for image in tree.images} if notices else set()
    return [file for file in texts if file not in notices or loose_stem(file) in image_stems]


def _pair_by_convention(images: list[str], draft: Draft) -> dict[str, str]:
    """Pair within the images' own folders and their `labels` twins or siblings, wherever the YAML file has put them."""
    image_folders = dict.fromkeys(map(folder_of, images))
    twins = (label_folder(folder) or os.path.join(folder_of(folder), "labels") for folder in image_folders)
    folders = dict.fromkeys([*image_folders, *filter(os.path.isdir, twins)])
    trees = [FileTree(folder, recursive=False) for folder in folders]
    present = sorted({*images, *(image for tree in trees for image in tree.images)})
    return pair_by_stem(_label_files(trees), present, draft)[0]


def _backgrounds(tree: FileTree, pairs: dict[str, str], unlabelled: list[str], draft: Draft) -> Iterator[str]:
    """The images without a label file that belong to the set. Others, such as previews, may well show objects."""
    labelled_folders = set(map(folder_of, pairs))
    belongs = cache(lambda folder: folder in labelled_folders or label_folder(folder) or tree.split_of(folder + os.sep))
    draft.report_skipped(
        (image for image in unlabelled if not belongs(folder_of(image))), "is in a folder without labels"
    )
    return (image for image in unlabelled if belongs(folder_of(image)))


def _number(names: dict[int, str], draft: Draft) -> Labels:
    return {class_id: draft.classes.label(name) for class_id, name in names.items()}


def _class_list_reader(class_lists: list[str], draft: Draft) -> Callable[[str], Labels]:
    """The labels for a file, from the list nearest to it: LabelImg keeps one per folder, each in its own order."""
    nearest: dict[str, str] = {}
    for file in sorted(class_lists, key=lambda file: (file.count(os.sep), stem(file).lower() != "classes")):
        for folder in Path(file).parents:
            nearest.setdefault(str(folder), file)

    @cache
    def labels_in(folder: str) -> Labels:
        if folder not in nearest:
            return labels_in(os.path.dirname(folder))
        if not (lines := read_lines(nearest[folder], MAX_ANNOTATION_BYTES)):
            raise DatasetError.in_file(nearest[folder], "is empty, but should list the class names")
        return _number(dict(enumerate(name for _, name in lines)), draft)

    return lambda file: labels_in(folder_of(file))


def _number_by_id(files: list[str], draft: Draft) -> Labels:
    ids = set()
    for file in files:
        try:
            words = [row.split()[0] for _, row in read_lines(file, MAX_ANNOTATION_BYTES)]
        except DatasetError:
            continue  # Reading its boxes reports it.
        ids |= {int(word) for word in words if word.isdecimal() and len(word) < 10}
    return _number({class_id: str(class_id) for class_id in sorted(ids)}, draft)


def _read_labels(file: str, image: int, labels: Labels, has_keypoints: bool, draft: Draft) -> None:
    for number, row in read_lines(file, MAX_ANNOTATION_BYTES):
        if row.startswith("#"):
            continue
        try:
            class_id, box = _parse_row(row, has_keypoints)
            if class_id not in labels:
                known = f"{min(labels):g} to {max(labels):g}" if labels else "none"
                raise ValueError(f"unknown class {class_id:g}; the class ids with a name are {known}")
            draft.add_object(image, box, labels[class_id], number)
        except ValueError as error:
            draft.report(file, str(error), number, fatal=True)


def _parse_row(row: str, has_keypoints: bool) -> tuple[float, tuple[float, float, float, float]]:
    try:
        class_id, *values = map(float, row.split())
    except ValueError:
        raise ValueError(f"a row must be numbers separated by spaces, but is {excerpt(row)}") from None
    if has_keypoints:
        del values[4:]
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"a row is a class id, then `cx cy w h` or a polygon's points, but has {len(values) + 1} values"
        )
    if max(values) > _MAX_FRACTION or min(values) < -_MAX_FRACTION:
        raise ValueError(f"{max(values, key=abs):g} looks like pixels, but a row's values are fractions in 0..1")
    if len(values) == 4:
        x, y, width, height = values
        return class_id, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    if math.isnan(sum(values)):
        raise ValueError("a polygon has a coordinate that is not a usable number")
    xs, ys = values[0::2], values[1::2]
    return class_id, (min(xs), min(ys), max(xs), max(ys))
