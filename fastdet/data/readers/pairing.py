"""Pairing annotation files with their images, by file stem."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from fastdet.data.files import IMAGE_SUFFIXES, folder_of, group_by_folder, name_key, stem, suffix
from fastdet.data.readers.draft import Draft

_ROLE_WORDS = re.compile(r"(jpeg)?images?|imgs?|labels?|annotations?|annots?|anns?|xmls?|[-_ ]")
# Pascal VOC and CVAT keep masks here, under their images' stems.
_MASK_FOLDERS = frozenset({"segmentationclass", "segmentationobject"})


def without_masks(images: Iterable[str]) -> list[str]:
    folders = group_by_folder(images).items()
    return [
        path for folder, paths in folders if _MASK_FOLDERS.isdisjoint(folder.lower().split(os.sep)) for path in paths
    ]


def loose_stem(path: str) -> str:
    """A stem as it compares across systems and tools, some of which name the annotation of `a.jpg` `a.jpg.xml`."""
    name = name_key(stem(path))
    return name.rpartition(".")[0] if suffix(name) in IMAGE_SUFFIXES else name


def _without_role_words(folder: str) -> Hashable:
    """What `images/train` shares with `labels/train`, and `VOC2007/JPEGImages` with `VOC2007/Annotations`."""
    return tuple(rest for part in name_key(folder).split(os.sep) if (rest := _ROLE_WORDS.sub("", part)))


# What two folders may share, closest kinship first: sets often repeat a stem in every split, year or video.
_SURE_KINSHIPS: tuple[Callable[[str], Hashable], ...] = (str, _without_role_words)
_GUESSED_KINSHIPS: tuple[Callable[[str], Hashable], ...] = (folder_of, os.path.basename, lambda _: None)
# How to compare an annotation's name with an image's, strictest first.
_NAMINGS: tuple[tuple[Callable[[str], str], ...], ...] = (
    (stem, stem),
    (stem, os.path.basename),
    (loose_stem, loose_stem),
)


def pair_by_stem(files: Sequence[str], images: Sequence[str], draft: Draft) -> tuple[dict[str, str], list[str]]:
    """Map images to their annotation files, and list the images that have none. Files left over are reported."""
    pairs: dict[str, str] = {}
    settled: set[str] = set()
    file_folders, image_folders = group_by_folder(files), group_by_folder(images)
    for kinship in (*_SURE_KINSHIPS, *_GUESSED_KINSHIPS):
        families: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, folders in enumerate((file_folders, image_folders)):
            for folder, paths in folders.items():
                # Folders that have found a partner stay out of the guesses, so an orphan adopts no stranger's image.
                if kinship in _SURE_KINSHIPS or settled.isdisjoint(paths):
                    families[kinship(folder)][side].extend(paths)
        for family in filter(all, families.values()):
            for keys in _NAMINGS:
                own_files, own_images = (_group(paths, key, settled) for paths, key in zip(family, keys, strict=True))
                for key, annotations in own_files.items():
                    if candidates := own_images.get(key):
                        pairs[_choose_image(annotations, candidates, draft)] = annotations[0]
                        settled.update(annotations, candidates)
    for file in files:
        if file not in settled:
            draft.report(file, "has no image of the same name; skipped")
    return pairs, [image for image in images if image not in settled]


def _group(paths: Iterable[str], stem_of: Callable[[str], str], settled: set[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        if path not in settled:
            groups[stem_of(path)].append(path)
    return groups


def _choose_image(files: list[str], images: list[str], draft: Draft) -> str:
    if len(files) > 1:
        draft.report(files[0], f"and {files[1]} both describe {images[0]}; remove one", fatal=True)
    elif len(images) > 1:
        # A PNG beside a JPEG of the same stem is its mask or its copy.
        images = sorted(images, key=lambda image: suffix(image) not in (".jpg", ".jpeg"))
        if folder_of(images[0]) == folder_of(images[1]):
            draft.report_skipped(images[1:], f"has the same stem as {os.path.basename(images[0])}")
        else:
            draft.report(files[0], f"could describe {images[0]} or {images[1]}; remove one", fatal=True)
    return images[0]
