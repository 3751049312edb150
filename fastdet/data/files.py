"""The files of a data set: one walk over its folder, and reading within a size limit."""

import os
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from tqdm import tqdm

from fastdet.data.problems import DatasetError
from fastdet.data.splits import standard_split

IMAGE_SUFFIXES = frozenset({".bmp", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
MAX_FOLDER_DEPTH = 16
MAX_TEXT_BYTES = 256 << 20

Item = TypeVar("Item")


def progress(items: Iterable[Item], description: str) -> Iterable[Item]:
    """A progress bar that appears only on a terminal, and only once the work has proved long."""
    return tqdm(items, description, leave=False, disable=None, delay=1, unit=" files")


def read_bytes(path: str, limit: int) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DatasetError.in_file(path, "is not a file")
        if status.st_size > limit:
            raise DatasetError.in_file(path, f"is larger than the limit of {limit >> 20:,} MiB")
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise DatasetError.in_file(path, f"cannot be read: {error.strerror}") from error


def read_text(path: str, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DatasetError.in_file(path, "is not UTF-8 text; save it as UTF-8", line) from error


def read_lines(path: str, limit: int = MAX_TEXT_BYTES) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    lines = enumerate(read_text(path, limit).splitlines(), start=1)
    return [(number, stripped) for number, line in lines if (stripped := line.strip())]


def name_key(name: str) -> str:
    """File names as they compare across systems: macOS decomposes accents, and it and Windows ignore case."""
    return unicodedata.normalize("NFC", name).casefold()


def stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rpartition(".")[0]


def folder_of(path: str) -> str:
    return path.rpartition(os.sep)[0] or os.sep


class FileTree:
    """Every visible file under a folder, as absolute paths in sorted order. Links are followed."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        self._split_of_folder: dict[str, str | None] = {}
        self._walk(root, None, 0, set())

    def files(self, *suffixes: str) -> list[str]:
        return sorted(path for suffix in suffixes for path in self._by_suffix.get(suffix, ()))

    @cached_property
    def images(self) -> list[str]:
        return self.files(*IMAGE_SUFFIXES)

    @cached_property
    def images_by_stem(self) -> dict[str, list[str]]:
        """The images, under the `name_key` of their stems."""
        return group_by_stem(self.images)

    def parts(self, path: str) -> list[str]:
        return path[len(self.root) :].strip(os.sep).split(os.sep)

    def split_of(self, path: str) -> str | None:
        """The split that the innermost folder around a file names, if one below the root does."""
        return self._split_of_folder.get(folder_of(path))

    def _walk(self, folder: str, split: str | None, depth: int, visited: set[tuple[str, str | None]]) -> None:
        # A folder that links make reachable twice is read once per split, which also ends loops.
        identity = (os.path.realpath(folder), split)
        if identity in visited or (depth and f"{os.path.realpath(self.root)}{os.sep}".startswith(identity[0] + os.sep)):
            return
        visited.add(identity)
        if depth > MAX_FOLDER_DEPTH:
            raise DatasetError.in_file(folder, f"lies deeper than the limit of {MAX_FOLDER_DEPTH} folders")
        self._split_of_folder[folder] = split
        subfolders = []
        for entry in _visible_entries(folder):
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                subfolders.append((entry.is_symlink(), entry.name, entry.path))
            else:
                self._by_suffix["." + entry.name.rpartition(".")[2].lower()].append(entry.path)
        for _, name, path in sorted(subfolders):
            self._walk(path, standard_split(name) or split, depth + 1, visited)


def group_by_stem(paths: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(name_key(stem(path)), []).append(path)
    return groups


def _visible_entries(folder: str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "lost+found")))
    except OSError as error:
        raise DatasetError.in_file(folder, f"cannot be read: {error.strerror}") from error
