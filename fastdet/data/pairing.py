"""Pairing annotation files with images, by file stem."""

import os
from collections.abc import Sequence
from functools import lru_cache

from fastdet.data.draft import Draft
from fastdet.data.files import FileTree, folder_of, group_by_stem, name_key, stem

# Pascal VOC and CVAT keep masks here under their images' stems.
_MASK_FOLDERS = frozenset({"segmentationclass", "segmentationobject"})


def photographs(tree: FileTree) -> list[str]:
    """The images of a tree, less segmentation masks."""
    folders = set(map(folder_of, tree.images))
    masks = {folder for folder in folders if _MASK_FOLDERS.intersection(map(str.lower, tree.parts(folder)))}
    return [path for path in tree.images if folder_of(path) not in masks]


def pair_by_stem(
    tree: FileTree, annotation_files: Sequence[str], images: Sequence[str], draft: Draft
) -> dict[str, str]:
    """Map images to their annotation files. Where several share a stem, the closest folders pair up."""
    pairs: dict[str, str] = {}
    images_by_stem = group_by_stem(images)
    for key, files in group_by_stem(annotation_files).items():
        candidates = images_by_stem.get(key, [])
        ranked = sorted(
            (_distance(file, image), file, image)
            for file in files
            for image in candidates
            if None in (splits := (tree.split_of(file), tree.split_of(image))) or splits[0] == splits[1]
        )
        unpaired = set(files)
        for _, file, image in ranked:
            if file in unpaired and image not in pairs:
                pairs[image] = file
                unpaired.remove(file)
        for file in sorted(unpaired):
            draft.report(file, "has no image of the same name; skipped")
    return pairs


def _distance(file: str, image: str) -> tuple[int, bool]:
    return _folder_distance(folder_of(file), folder_of(image)), stem(file) != stem(image)


@lru_cache(maxsize=4096)
def _folder_distance(first: str, second: str) -> int:
    return len(set(name_key(first).split(os.sep)) ^ set(name_key(second).split(os.sep)))
