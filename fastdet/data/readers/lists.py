"""Splits from text files that list images, as in VOC's `ImageSets/Main` and Darknet, or else from folder names."""

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from fastdet.data.files import MAX_LIST_BYTES, FileTree, folder_of, group_by_folder, read_lines, stem
from fastdet.data.problems import excerpt
from fastdet.data.readers.draft import Draft
from fastdet.data.readers.references import ImageIndex
from fastdet.data.splits.names import exact_split, mentioned_split

_IMAGE_SETS = re.compile(r"(.*)[/\\]imagesets(?:[/\\]main)?", re.IGNORECASE)
_PRESENCE_FLAG = re.compile(r"\s(-1|0|1)$")


def find_split_lists(tree: FileTree) -> list[str]:
    texts = tree.files(".txt")
    image_sets = [file for file in texts if "imagesets" in file.lower() and _IMAGE_SETS.fullmatch(folder_of(file))]
    # `train_001.txt` is a label file, and so is `test.txt` if there is a `test.jpg`.
    named = [file for file in texts if len(stem(file)) < 16 and re.fullmatch(r"(20\d\d_)?\D+(20\d\d)?", stem(file))]
    named = [file for file in named if exact_split(stem(file))]
    image_stems = set(map(stem, tree.images)) if named else set()
    return image_sets or [file for file in named if stem(file) not in image_stems]


def assign_splits(
    tree: FileTree, lists: Sequence[str], images: Collection[str], draft: Draft
) -> dict[str, Sequence[str]]:
    """Each image's splits: those whose lists name it, or else the one that its folder names."""
    listed: dict[str, list[str]] = defaultdict(list)
    ordered = sorted(images)
    indexes: dict[str, ImageIndex] = {}
    without_train_list = []
    whole_set_lists = dict(_whole_set_lists(lists, draft))
    for file, split, names in _name_lists(whole_set_lists, tree):
        # A list speaks of the images beside it: each year of a VOCdevkit numbers its own.
        scope = match[1] if (match := _IMAGE_SETS.fullmatch(folder_of(file))) else folder_of(file)
        if scope not in indexes:
            indexes[scope] = ImageIndex(_under(scope, ordered) or ordered)
        missing = []
        for number, entry in whole_set_lists[file]:
            found = indexes[scope].find(entry.strip('"')) or indexes[scope].find(entry.split()[0])
            if len(found) > 1:
                found = [image for image in found if tree.split_of(image) == split] or found
            if len(found) > 1:
                draft.report(file, f"{excerpt(entry)} could be {found[0]} or {found[1]}", number, fatal=True)
            elif found:
                listed[found[0]].append(split)
                if split == "trainval" and "train" not in names:
                    without_train_list.append(found[0])
            else:
                missing.append((number, entry))
        if missing:
            more = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
            cause = f"no annotated image matches {excerpt(missing[0][1])}{more}; skipped"
            draft.report(file, cause, missing[0][0])
    # A year with only `trainval` must train beside a year that has `train`.
    for image in without_train_list:
        if "val" not in listed[image]:
            listed[image].append("train")
    by_folder = {image: [name] if (name := tree.split_of(image)) else [] for image in ordered}
    return draft.settle_splits(by_folder | listed)


def _name_lists(lists: Iterable[str], tree: FileTree) -> Iterator[tuple[str, str, list[str]]]:
    """Each list with its split, and with the splits of all the lists in its folder."""
    for files in group_by_folder(lists).values():
        names = [mentioned_split(stem(file)) or stem(file) for file in files]
        # CVAT calls each export's one list `default` or `train`, whichever split's folder it is then put in.
        if len(files) == 1 and names[0] not in ("val", "test"):
            names = [tree.sure_split_of(files[0]) or names[0]]
        yield from ((file, name, names) for file, name in zip(files, names, strict=True))


def _whole_set_lists(lists: Sequence[str], draft: Draft) -> Iterator[tuple[str, list[tuple[int, str]]]]:
    """The lists with their entries, less VOC's per-class ones such as `dog_train.txt`."""
    present = {(folder_of(file), stem(file)) for file in lists}
    for file in lists:
        prefix, _, split = stem(file).rpartition("_")
        if prefix and (folder_of(file), split) in present:
            continue
        entries = []
        with draft.collecting_errors():
            if not (entries := read_lines(file, MAX_LIST_BYTES)):
                draft.report(file, "lists no images")
        if not (prefix and all(_PRESENCE_FLAG.search(entry) for _, entry in entries)):
            yield file, entries


def _under(folder: str, ordered: list[str]) -> list[str]:
    return ordered[bisect_left(ordered, folder + os.sep) : bisect_left(ordered, folder + chr(ord(os.sep) + 1))]
