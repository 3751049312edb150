"""Finding the images that lists and COCO files name, often by the paths of another machine."""

import os
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

from fastdet.data.files import IMAGE_SUFFIXES, folder_of, name_key, stem, suffix


def path_parts(reference: str) -> list[str]:
    """The parts of a path as any system writes it."""
    return [part for part in reference.replace("\\", "/").split("/") if part not in ("", ".")]


class ImageIndex:
    """Looks images up by name, and tells namesakes apart by the folders that a reference mentions."""

    def __init__(self, images: Sequence[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for image in images:
            self._by_stem[name_key(stem(image))].append(image)
        self._folder_names = {name_key(os.path.basename(folder)) for folder in set(map(folder_of, images))}
        self._by_folders: dict[str, dict[tuple[str, ...], list[str]]] = {}

    def find(self, reference: str) -> list[str]:
        """The images whose paths end most like the reference, which need have no suffix."""
        return self._find(reference) or self._find(unquote(reference))

    def _find(self, reference: str) -> list[str]:
        *folders, name = path_parts(reference.strip()) or [""]
        ending = suffix(name)
        own_stem = name.rpartition(".")[0] if ending in IMAGE_SUFFIXES or ending == ".xml" else name
        key = name_key(own_stem)
        found = self._by_stem.get(key, [])
        if len(found) > 1 and folders:
            by_folders = self._namesakes_by_folders(key)
            for depth in range(1, len(folders) + 1):
                if (tail := tuple(map(name_key, folders[-depth:]))) not in by_folders:
                    break
                found = by_folders[tail]
        if folders and (parent := name_key(folders[-1])) in self._folder_names:
            # The folder is here, so an image that it lacks is missing, whatever other folders hold.
            found = [image for image in found if parent in name_key(folder_of(image)).split(os.sep)]
        if ending in IMAGE_SUFFIXES:
            found = [image for image in found if suffix(image) == ending]
        return found if len(found) < 2 else [image for image in found if stem(image) == own_stem] or found

    def _namesakes_by_folders(self, key: str) -> dict[tuple[str, ...], list[str]]:
        if key not in self._by_folders:
            groups = self._by_folders.setdefault(key, {})
            for image in self._by_stem[key]:
                folders = name_key(folder_of(image)).split(os.sep)
                for start in range(len(folders)):
                    groups.setdefault(tuple(folders[start:]), []).append(image)
        return self._by_folders[key]
