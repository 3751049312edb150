"""Text files that list classes, or the images of a split, as in VOC's `ImageSets/Main` and Darknet."""

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache

from fastdet.data.files import (
    IMAGE_SUFFIXES,
    MAX_LIST_BYTES,
    FileTree,
    folder_of,
    group_by,
    loose_stem,
    read_lines,
    starts_like,
    stem,
)
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.draft import Draft
from fastdet.data.readers.references import ImageIndex, outermost, path_parts
from fastdet.data.splits.folders import FolderSplits
from fastdet.data.splits.names import exact_split, sibling_splits

Entries = list[tuple[int, str]]

_IMAGE_SETS = re.compile(r"(.*)[/\\]imagesets(?:[/\\]main)?", re.IGNORECASE)
_CLASS_LIST_STEMS = frozenset({"classes", "_classes", "class_names", "labels", "predefined_classes"})
_LIST_NAME = re.compile(r"(20\d\d_)?\D{3,10}(20\d\d)?")  # but `train_001.txt` is a label file
_SPLIT_WORD = re.compile("train|val|test", re.IGNORECASE)
ROWS = re.compile(rb"\A(\xef\xbb\xbf)?\s*(\Z|\d\S*(\s+[-.\d]\S*){4})")  # of a YOLO label file, which may have none
_PRESENCE_FLAG = re.compile(r"\s(-1|0|1)$")
# What may follow a name on its line: a flag, several numbers, or anything at all once its suffix has ended it.
_AFTER_SUFFIX = "|".join(rf"(?<=\{ending})" for ending in sorted(IMAGE_SUFFIXES))
_COLUMNS = [
    re.compile(columns, re.IGNORECASE) for columns in (r"\s-?\d+$", r"(\s\s?-?\d+){2,9}$", rf"({_AFTER_SUFFIX})\s.*")
]


def _holds_boxes(file: str, tree: FileTree) -> bool:
    """Whether a text file with the name of a list, such as `test.txt`, is the label file of a `test.jpg`."""
    return loose_stem(file) in tree.image_stems and starts_like(file, ROWS)


def find_class_lists(tree: FileTree) -> list[str]:
    named = [file for file in tree.files(".txt") if stem(file).lower() in _CLASS_LIST_STEMS]
    return sorted([*tree.files(".names", ".labels"), *(file for file in named if not _holds_boxes(file, tree))])


def find_split_lists(tree: FileTree) -> list[str]:
    texts = tree.files(".txt")
    image_sets = [file for file in texts if "imagesets" in file.lower() and _IMAGE_SETS.fullmatch(folder_of(file))]
    named = (file for file in texts if _LIST_NAME.fullmatch(stem(file)) and exact_split(stem(file)))
    return image_sets or [file for file in named if not _holds_boxes(file, tree)] or _longer_named_lists(texts, tree)


def _longer_named_lists(texts: Sequence[str], tree: FileTree) -> list[str]:
    """Such as `train_list.txt` beside `val_list.txt`. Logs have such names too, but do not start with an image's."""
    lists = []
    mentions = (file for file in texts if _SPLIT_WORD.search(stem(file)) and loose_stem(file) not in tree.image_stems)
    for files in group_by(folder_of, (file for file in mentions if _starts_with_an_image(file, tree))).values():
        splits, is_doubtful = sibling_splits(list(map(stem, files)))
        lists += [file for file in files if stem(file) in splits and not is_doubtful]
    return lists


def _starts_with_an_image(file: str, tree: FileTree) -> bool:
    with suppress(DatasetError):
        for _, line in read_lines(file, MAX_LIST_BYTES)[:1]:
            names = (name for text in (line.strip('"'), line.split()[0]) for name in path_parts(text)[-1:])
            return not ROWS.match(line.encode()) and any(loose_stem(f"{own}.txt") in tree.image_stems for own in names)
    return False


def assign_splits(tree: FileTree, labelled: Mapping[str, str | None], draft: Draft) -> dict[str, list[str]]:
    """Each image's splits: those whose lists name it, or else the one that its or its label file's folder names."""
    images, listed, trainval_only = sorted(labelled), defaultdict(list), []
    folders = FolderSplits(tree.root, images)
    # A list speaks of the images beside it: each year of a VOCdevkit numbers its own.
    index_of = cache(lambda scope: ImageIndex(images_under(scope, images) or images))
    for folder, files in group_by(folder_of, find_split_lists(tree)).items():
        index = index_of(match[1] if (match := _IMAGE_SETS.fullmatch(folder)) else folder)
        lists = list(_read_lists(files, draft))
        for file, split, entries in lists:
            # CVAT calls each export's one list `default` or `train`, whichever split's folder it is then put in.
            if len(lists) == 1 and split not in ("val", "test") and (around := folders.around(file)).is_sure:
                split = around.name or split
            found = list(_look_up(file, entries, index, folders, split, draft))
            for image in found:
                listed[image].append(split)
            if split == "trainval" and all(name != "train" for _, name, _ in lists):
                trainval_only += found
    for image in trainval_only:  # A year with only `trainval` must train beside a year that has `train`.
        if "val" not in listed[image]:
            listed[image].append("train")
    named = folders.splits_of(image for image in images if image not in listed)
    if named and not any(named.values()):
        label_files = [labelled[image] or image for image in named]
        by_label_file = FolderSplits(tree.root, filter(None, labelled.values())).splits_of(label_files)
        named = {image: by_label_file[file] for image, file in zip(named, label_files, strict=True)}
    # Where a list picks a split's images from a folder, the folder's name adds none to them.
    picked = {(folder_of(image), split) for image, splits in listed.items() for split in splits} if named else set()
    return listed | {
        image: [name] if name and (folder_of(image), name) not in picked else [] for image, name in named.items()
    }


def images_under(folder: str, ordered: list[str]) -> list[str]:
    return ordered[bisect_left(ordered, folder + os.sep) : bisect_left(ordered, folder + chr(ord(os.sep) + 1))]


def _read_lists(files: Sequence[str], draft: Draft) -> Iterator[tuple[str, str, Entries]]:
    """A folder's lists with their splits. Those per class, as `dog_train.txt`, count only if there are no others."""
    names = set(map(stem, files))
    whole, per_class = {}, {}
    for file in files:
        prefix, _, last_word = stem(file).rpartition("_")
        if prefix and last_word in names:
            continue
        with draft.collecting_errors():
            if not (entries := read_lines(file, MAX_LIST_BYTES)):
                draft.report(file, "lists no images")
            elif (prefix or not exact_split(last_word)) and all(_PRESENCE_FLAG.search(line) for _, line in entries):
                per_class[file] = exact_split(last_word), entries
            else:
                whole[file] = entries
    splits, _ = sibling_splits(list(map(stem, whole)))
    yield from ((file, splits.get(stem(file), stem(file)), entries) for file, entries in whole.items())
    yield from ((file, split, entries) for file, (split, entries) in per_class.items() if split and not whole)


def _look_up(
    file: str, entries: Entries, index: ImageIndex, folders: FolderSplits, split: str, draft: Draft
) -> Iterator[str]:
    """A line is a name, spaces and all. Only a list whose lines name nothing may have further columns."""
    lines = [line for _, line in entries]
    matches = [index.find(line.strip('"')) for line in lines]
    for columns in _COLUMNS:
        if not any(matches) and all(map(columns.search, lines)):
            matches = [index.find(columns.sub("", line)) for line in lines]
    for (number, line), namesakes in zip(entries, matches, strict=True):
        if len(found := namesakes) > 1:
            at_home = [image for image in found if (own := folders.around(image)).is_sure and own.name == split]
            found = outermost(at_home or found)
        if len(found) > 1:
            draft.report(file, f"{excerpt(line)} could be {found[0]} or {found[1]}", number, fatal=True)
        yield from found[:1]
    if missing := [entry for entry, found in zip(entries, matches, strict=True) if not found]:
        more = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        draft.report(file, f"no annotated image matches {excerpt(missing[0][1])}{more}; skipped", missing[0][0])
