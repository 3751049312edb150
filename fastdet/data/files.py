"""The files of a data set: one walk over its folder, and reading within a size limit."""

import os
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import BinaryIO, TypeVar

from tqdm import tqdm

from fastdet.data.own_files import holds_predictions, run_files_among
from fastdet.data.problems import DatasetError
from fastdet.data.splits.names import exact_split, mentioned_split, split_rank

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
MAX_FOLDER_DEPTH = 32
MAX_ANNOTATION_BYTES = 16 << 20  # of a file that describes one image
MAX_LIST_BYTES = 256 << 20

# Hidden files and the litter of archives and file systems.
_SKIPPED_PREFIXES = (".", "__MACOSX", "lost+found")

Item = TypeVar("Item")


def progress(items: Iterable[Item], description: str) -> Iterable[Item]:
    """A progress bar that appears only on a terminal, and only once the work has proved long."""
    return tqdm(items, description, leave=False, disable=None, delay=1, unit=" files")


@contextmanager
def open_within(path: str, limit: int) -> Iterator[BinaryIO]:
    """Open a regular file of at most `limit` bytes."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DatasetError.in_file(path, "is not a file")
        if status.st_size > limit:
            raise DatasetError.in_file(path, f"is larger than the limit of {limit >> 20:,} MiB")
        with open(path, "rb", buffering=4096) as file:
            yield file
    except OSError as error:
        raise DatasetError.in_file(path, f"cannot be read: {error.strerror}") from error


def read_bytes(path: str, limit: int) -> bytes:
    with open_within(path, limit) as file:
        return file.read()


def read_lines(path: str, limit: int) -> list[tuple[int, str]]:
    """The lines of a text file that are not blank, stripped, each with its number."""
    try:
        text = read_bytes(path, limit).decode("utf-8-sig")
        if "\0" in text:
            raise DatasetError.in_file(path, "is not UTF-8 text; save it as UTF-8")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise DatasetError.in_file(path, "is not UTF-8 text; save it as UTF-8", line_number) from error
    return [(number, stripped) for number, line in enumerate(text.splitlines(), 1) if (stripped := line.strip())]


def name_key(name: str) -> str:
    """File names as they compare across systems: macOS decomposes accents, and it and Windows ignore case."""
    return unicodedata.normalize("NFC", name).casefold()


# These three run several times per file, where `os.path` and `pathlib` would cost seconds on a large set.
def folder_of(path: str) -> str:
    return path.rpartition(os.sep)[0] or os.sep


def stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rpartition(".")[0]


def suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def group_by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[folder_of(path)].append(path)
    return groups


class FileTree:
    """Every visible file under a folder, less our own outputs, as sorted absolute paths. Links are followed."""

    def __init__(self, root: str, *, recursive: bool = True) -> None:
        self.root = root
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        self._split_of_folder: dict[str, str | None] = {}
        self._divided: set[str] = set()  # folders at or below one that has another split's folder beside it
        self._visited: set[tuple[str, str | None]] = set()
        self._real_root = os.path.join(os.path.realpath(root), "")
        if recursive:
            self._walk(root, split=None, depth=0, holds_everything=True)
        else:
            self._list(root)

    def files(self, *suffixes: str) -> list[str]:
        return sorted(path for ending in suffixes for path in self._by_suffix.get(ending, ()))

    @cached_property
    def images(self) -> list[str]:
        return self.files(*IMAGE_SUFFIXES)

    def split_of(self, path: str) -> str | None:
        """The split that the folders around a file name, if any below the root does."""
        return self._split_of_folder.get(folder_of(path))

    def sure_split_of(self, path: str) -> str | None:
        """As `split_of`, but only where the folder that names the split lies beside another split's."""
        return self.split_of(path) if folder_of(path) in self._divided else None

    def _walk(self, folder: str, split: str | None, depth: int, holds_everything: bool) -> None:
        # A folder that links make reachable twice is read once per split, and a link back up is not followed.
        real_folder = os.path.join(os.path.realpath(folder), "")
        if (real_folder, split) in self._visited or (depth and self._real_root.startswith(real_folder)):
            return
        self._visited.add((real_folder, split))
        if depth > MAX_FOLDER_DEPTH:
            raise DatasetError.in_file(folder, f"lies deeper than the limit of {MAX_FOLDER_DEPTH} folders")
        self._split_of_folder[folder] = split
        subfolders = self._list(folder)
        # The one folder that an archive unpacks into names the project, as in `test_run`, and not a split.
        wraps = holds_everything and len(subfolders) == 1 and IMAGE_SUFFIXES.isdisjoint(self._by_suffix)
        named = {entry.path: (exact_split if wraps else mentioned_split)(entry.name) for entry in subfolders}
        divides, is_divided = len(set(named.values()) - {None}) > 1, folder in self._divided
        for entry in sorted(subfolders, key=lambda entry: (entry.is_symlink(), entry.name)):
            own = named[entry.path]
            if is_divided and not divides:
                # `test/train` and `train/test_tube` are classes, but `train/val` keeps its images out of training.
                own = max(split, exact_split(entry.name) or split, key=split_rank)
            if is_divided or (divides and own):
                self._divided.add(entry.path)
            self._walk(entry.path, own or split, depth + 1, wraps)

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        """Note a folder's files and return its subfolders."""
        subfolders, paths = [], {}
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.startswith(_SKIPPED_PREFIXES):
                        continue
                    if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                        subfolders.append(entry)
                    else:
                        paths[entry.name] = entry.path
        except OSError as error:
            raise DatasetError.in_file(folder, f"cannot be read: {error.strerror}") from error
        run_files = run_files_among(paths)
        for name, path in paths.items():
            if name not in run_files:
                self._by_suffix[suffix(name)].append(path)
        return [entry for entry in subfolders if not holds_predictions(entry.path)]
