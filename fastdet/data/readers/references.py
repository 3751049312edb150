"""Finding the images that lists and label files name, often by the paths of another machine."""

import os
from collections.abc import Iterable
from urllib.parse import unquote

from fastdet.data.files import IMAGE_SUFFIXES, folder_of, group_by, name_key, stem, suffix

_LABEL_SUFFIXES = (".json", ".txt", ".xml")  # A list may name the label files in place of their images.


def path_parts(reference: str) -> list[str]:
    """The parts of a path as any system writes it."""
    return [part for part in reference.replace("\\", "/").split("/") if part not in ("", ".")]


class ImageIndex:
    """Looks images up by name, and tells namesakes apart by the folders that a reference mentions."""

    def __init__(self, images: Iterable[str]) -> None:
        by_stem = group_by(lambda image: name_key(stem(image)), images)
        # By the last parts of a path, the images that end in them, grouped by the part before.
        self._endings: dict[tuple[str, ...], dict[str, list[str]]] = {(): by_stem}
        folders = {folder_of(image) for namesakes in by_stem.values() for image in namesakes}
        self._folder_names = {name_key(os.path.basename(folder)) for folder in folders}

    def find(self, reference: str) -> list[str]:
        """The images whose paths end most like the reference, which need have no suffix."""
        return self._find(reference) or self._find(unquote(reference))

    def _find(self, reference: str) -> list[str]:
        *folders, name = path_parts(reference.strip()) or [""]
        own_suffix = suffix(name)
        own_stem = stem(name) if own_suffix in IMAGE_SUFFIXES or own_suffix in _LABEL_SUFFIXES else name
        ending: tuple[str, ...] = (name_key(own_stem),)
        found = self._endings[()].get(ending[0], [])
        for folder in map(name_key, reversed(folders)) if len(found) > 1 else ():
            if ending not in self._endings:
                before = -1 - len(ending)
                self._endings[ending] = group_by(lambda image: name_key(image.split(os.sep)[before]), found)  # noqa: B023
            if folder not in self._endings[ending]:
                break
            found, ending = self._endings[ending][folder], (folder, *ending)
        if folders and (parent := name_key(folders[-1])) in self._folder_names:
            # The folder is here, so an image that it lacks is missing, whatever other folders hold.
            found = [image for image in found if parent in name_key(folder_of(image)).split(os.sep)]
        if own_suffix in IMAGE_SUFFIXES:
            found = [image for image in found if suffix(image) == own_suffix]
        for parts in ([own_stem], [*folders[-1:], own_stem]) if len(found) > 1 else ():  # Now case counts.
            found = [image for image in found if image.rpartition(".")[0].endswith(os.sep.join(parts))] or found
        return found


def outermost(namesakes: list[str]) -> list[str]:
    """A name without folders means the image in the folder that holds all its namesakes, if one is there."""
    top = os.path.commonpath(namesakes)
    return [image for image in namesakes if folder_of(image) == top] or namesakes
