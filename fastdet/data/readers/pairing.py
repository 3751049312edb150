"""Formats with one label file per image: pairing the two by file stem, and reading the pairs."""

import os
import re
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from functools import cache

from fastdet.data.files import folder_of, group_by, loose_stem, name_key, progress, stem, suffix
from fastdet.data.readers.draft import NO_SPLIT, Draft, DraftImage, Size, split_for_the_rest
from fastdet.data.splits.names import ROLE_WORDS, exact_split, split_rank


def twin_key(folder: str) -> Hashable:
    """What `images/train` shares with `labels/train`, and `VOC2007/JPEGImages` with `VOC2007/Annotations`."""
    parts = name_key(folder).split(os.sep)
    return tuple(rest for part in parts if (rest := re.sub(r"[-_ ]", "", ROLE_WORDS.sub("", part))))


# What the folders of an image and its label file may share, closest first. Two candidates at once are an error.
_SURE_KINSHIPS: tuple[Callable[[str], Hashable], ...] = (str, twin_key)
_LOOSE_KINSHIPS: tuple[Callable[[str], Hashable], ...] = (folder_of, os.path.basename, lambda _: None)


def pair_by_stem(
    files: Sequence[str], images: Sequence[str], draft: Draft, declared: Container[str] = ()
) -> dict[str, str]:
    """Map images to their label files. Sets repeat stems in every split, year or video, so the folders matter.

    Of several images with one stem, a `declared` one gets the file.
    """
    pairs: dict[str, str] = {}
    free_files, free_images = files, images
    for kinship in (*_SURE_KINSHIPS, *_LOOSE_KINSHIPS):
        _pair(kinship, free_files, free_images, declared, pairs, draft)
        if len(pairs) == len(files):
            break
        # Only folders without any pair go on to the loose kinships, so that an orphan adopts no stranger's image.
        unit = str if kinship is str else folder_of
        taken = {*map(unit, [*pairs, *pairs.values()]), *draft.left_out}
        free_files, free_images = (
            [path for path in own if unit(path) not in taken] for own in (free_files, free_images)
        )
    draft.leave_out(set(files) - set(pairs.values()), "has no image of the same name")
    return pairs


def _pair(
    kinship: Callable[[str], Hashable],
    files: Sequence[str],
    images: Sequence[str],
    declared: Container[str],
    pairs: dict[str, str],
    draft: Draft,
) -> None:
    is_loose, kinship = kinship in _LOOSE_KINSHIPS, cache(kinship)
    families = set(map(kinship, set(map(folder_of, files))))
    namesakes: dict[Hashable, dict[str, list[str]]] = {
        family: group_by(loose_stem, own)
        for family, own in group_by(lambda image: kinship(folder_of(image)), images).items()
        if family in families
    }
    split_of = cache(lambda folder: next(filter(None, map(exact_split, folder.split(os.sep)[:-3:-1])), None))
    for file in files if namesakes else ():
        found = namesakes.get(kinship(folder := folder_of(file)), {}).get(loose_stem(file), [])
        if is_loose and (split := split_of(folder)):
            found = [image for image in found if split_of(folder_of(image)) in (None, split)]
        if len(found) > 1:
            found = [image for image in found if stem(file) in (stem(image), os.path.basename(image))] or found
            # A PNG may be the JPEG's mask.
            found.sort(key=lambda image: (image not in declared, suffix(image) not in (".jpg", ".jpeg")))
            if other := [image for image in found if folder_of(image) != folder_of(found[0])]:
                draft.report(file, f"could describe {found[0]} or {other[0]}; remove one", fatal=True)
            draft.leave_out(found[1:], "has the same stem as another image")
        if found and (rival := pairs.setdefault(found[0], file)) != file:
            draft.report(rival, f"and {file} both describe {found[0]}; remove one", fatal=True)


def read_pairs(
    files: Iterable[str],
    pairs: Mapping[str, str],
    splits: Mapping[str, Sequence[str]],
    read: Callable[[str, int], Size],
    draft: Draft,
) -> None:
    """Add the images of `splits`, those that train first. `read` adds a file's boxes and gives its declared size."""
    rest = split_for_the_rest({name for names in splits.values() for name in names})
    placed = {image: names or [rest or ""] for image, names in splits.items() if names or rest}
    draft.leave_out((image for image in (*splits, *pairs) if image not in placed), NO_SPLIT)
    ordered = sorted(placed, key=lambda image: (min(map(split_rank, placed[image])), image))
    for image in progress(ordered, "Reading annotations"):
        size: Size = (0, 0)
        if file := pairs.get(image):
            with draft.collecting_errors():
                size = read(file, len(draft.images))
        draft.add_image(DraftImage(image, file, size), placed[image])
    # The other files are read only to count their boxes, so their faults are no errors.
    known = len(draft.problems)
    for file in sorted(set(files) - set(map(pairs.get, placed))):
        with draft.collecting_errors():
            read(file, draft.no_image("is in a label file that is left out"))
    del draft.problems[known:]
