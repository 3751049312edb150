"""YOLO text: a file of rows per image, with class names from a YAML file or from a list beside the labels."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

from fastdet.data.files import MAX_ANNOTATION_BYTES, FileTree, folder_of, loose_stem, read_lines, starts_like, stem
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.draft import NO_SPLIT, Draft, Size
from fastdet.data.readers.lists import ROWS, assign_splits, find_class_lists, find_split_lists
from fastdet.data.readers.pairing import pair_by_stem, read_pairs, twin_key
from fastdet.data.readers.shapes import Box, around_points
from fastdet.data.readers.yolo_description import Description, label_folder, label_folders
from fastdet.data.splits.folders import FolderSplits

# Rows are fractions of the image. Tools overshoot 1 a little; beyond this they can only be pixels or percentages.
_MAX_FRACTION = 1.5

Labels = dict[float, int]  # by the class id of a row


def find(tree: FileTree) -> list[str]:
    """Text files with an image's stem and, if there are any, the others with rows of numbers."""
    lists = {*find_split_lists(tree), *find_class_lists(tree)}
    is_paired = {file: loose_stem(file) in tree.image_stems for file in tree.files(".txt") if file not in lists}
    return [file for file in is_paired if is_paired[file] or starts_like(file, ROWS)] if any(is_paired.values()) else []


def read(files: Sequence[str], tree: FileTree, draft: Draft, description: Description | None = None) -> None:
    if description and description.sources:
        splits = description.splits_by_image(tree, draft)
        # Only the usual places count, lest a folder of predictions pass for the labels of a split that has none.
        folders = set(map(folder_of, splits))
        twins = {twin_key(own) for folder in folders for own in (folder, *label_folders(folder))}
        files, is_near = find(tree), cache(lambda folder: twin_key(folder) in twins)
        draft.leave_out((file for file in files if not is_near(folder_of(file))), "is in no split's `labels` folder")
        pairs = pair_by_stem([file for file in files if is_near(folder_of(file))], tree.images, draft, splits)
        # An image whose label file went to another of its stem is no background.
        splits = {image: names for image, names in splits.items() if image in pairs or image not in draft.left_out}
        draft.leave_out((image for image in tree.images if image not in splits), NO_SPLIT)
    else:
        pairs = pair_by_stem(files, tree.images, draft)
        splits = assign_splits(tree, dict.fromkeys(_backgrounds(tree, pairs, draft)) | pairs, draft)
    labels_for = _class_reader(tree, description, draft)
    has_keypoints, has_told = bool(description and description.has_keypoints), False

    def read_file(file: str, image: int) -> Size:
        nonlocal has_told
        labels = labels_for(folder_of(file))
        for number, row in read_lines(file, MAX_ANNOTATION_BYTES):
            try:
                if not row.startswith("#"):
                    class_id, box, has_sixth_value = _parse_row(row, has_keypoints)
                    label = labels.get(class_id)
                    draft.add_object(image, box, _unnamed(class_id, labels, draft) if label is None else label, number)
                    if has_sixth_value and not has_told and image >= 0:
                        has_told = True
                        draft.report(file, "a sixth value, here and elsewhere, is taken for a score or id", number)
            except ValueError as error:
                draft.report(file, str(error), number, fatal=True)
        return 0, 0

    read_pairs(files, pairs, splits, read_file, draft)
    for split, members in draft.members.items():
        if not any(draft.images[index].label_file for index in members):
            draft.report(draft.images[members[0]].path, f"has no label file, nor has any other image of `{split}`")


def _backgrounds(tree: FileTree, pairs: dict[str, str], draft: Draft) -> list[str]:
    """The images without a label file that lie among labelled ones. Others, such as previews, may show objects."""
    labelled, folders = set(map(folder_of, pairs)), FolderSplits(tree.root, pairs)
    belongs = cache(lambda own: own in labelled or label_folder(own) or folders.around(own + os.sep).name)
    return [image for image in tree.images if image not in draft.left_out and belongs(folder_of(image))]


def _class_reader(tree: FileTree, description: Description | None, draft: Draft) -> Callable[[str], Labels]:
    """The labels in a folder: the YAML file's, or the nearest list's, since LabelImg keeps one per folder."""

    def declare(names: dict[int, str]) -> Labels:
        return dict(zip(names, draft.classes.declare(names.values()), strict=True))

    nearest: dict[str, str] = {}
    for file in sorted(find_class_lists(tree), key=lambda file: (file.count(os.sep), stem(file).lower() != "classes")):
        for folder in Path(file).parents:
            nearest.setdefault(str(folder), file)
    if description and description.names:
        labels = declare(description.names)
    elif not nearest:
        draft.report(tree.root, "has no YAML file with `names` and no classes.txt; classes are named by their ids")
        labels = declare({number: str(number) for number in range(description.count if description else 0)})
    else:

        @cache
        def labels_in(folder: str) -> Labels:
            if folder not in nearest:
                return labels_in(os.path.dirname(folder))
            return declare(_listed_names(nearest[folder]))

        return labels_in
    return lambda _: labels


def _listed_names(file: str) -> dict[int, str]:
    if not (lines := read_lines(file, MAX_ANNOTATION_BYTES)):
        raise DatasetError.in_file(file, "is empty, but should list the class names")
    # LabelImg and Darknet give a blank line an id. One after every name is only a doubled line end.
    gaps = {number + 1: following - number for (number, _), (following, _) in pairwise(lines)}
    if len(set(gaps.values())) > 1:
        cause = "is blank, so the ids of the classes after it are unclear; delete the line, or name its class"
        raise DatasetError.in_file(file, cause, max(gaps, key=gaps.__getitem__))
    return dict(enumerate(name for _, name in lines))


def _unnamed(class_id: float, labels: Labels, draft: Draft) -> int:
    """The label of an id without a name, which is an error unless the set names none."""
    if labels or not (class_id.is_integer() and 0 <= class_id < 1e9):
        known = f"; the declared ids are {min(labels):g} to {max(labels):g}" if labels else ""
        raise ValueError(f"unknown class {class_id:g}{known}")
    return draft.classes.label(str(int(class_id)))


def _parse_row(row: str, has_keypoints: bool) -> tuple[float, Box, bool]:
    try:
        class_id, *values = map(float, row.split())
    except ValueError:
        raise ValueError(f"a row must be numbers separated by spaces, but is {excerpt(row)}") from None
    if (has_sixth_value := len(values) == 5) or has_keypoints:
        del values[4:]
    if len(values) < 4 or len(values) % 2:
        forms = "`cx cy w h`, a polygon's points or, with `kpt_shape` in the YAML file, a pose"
        raise ValueError(f"a row is a class id, then {forms}, but has {len(values) + 1} values")
    if max(values) > _MAX_FRACTION or min(values) < -_MAX_FRACTION:
        raise ValueError(f"{max(values, key=abs):g} looks like pixels, but a row's values are fractions in 0..1")
    if len(values) > 4:
        return class_id, around_points(values), False
    x, y, width, height = values
    return class_id, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), has_sixth_value
