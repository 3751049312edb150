"""The files of a data set: one walk over its folder, and reading within a size limit."""

import os
import re
import stat
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import BinaryIO, TypeVar

from tqdm import tqdm

from fastdet.data.own_files import PRELABELS_NOTE, is_own, unmarked_outputs
from fastdet.data.problems import DatasetError
from fastdet.data.splits.names import mentioned_split

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".webp"}
    | {".apng", ".dib", ".mpo", ".tif", ".tiff"}
)
# Pictures that cannot be read, and so are named and not passed over.
OTHER_PICTURE_SUFFIXES = frozenset(
    {".dcm", ".exr", ".fits", ".hdr", ".heic", ".heif", ".j2k", ".jp2", ".jxl", ".pcx", ".psd", ".qoi", ".tga"}
    | {".dds", ".eps", ".hif", ".ico", ".jpf", ".jpx", ".jxr", ".pam", ".pfm", ".sgi", ".svg", ".xcf"}
    | {".czi", ".dicom", ".fit", ".lif", ".lsm", ".nd2", ".ndpi", ".nii", ".svs"}
    | {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}
)
_DRAWN_SUFFIXES = IMAGE_SUFFIXES | {".mp4"}
MAX_FOLDER_DEPTH = 32
MAX_ANNOTATION_BYTES = 16 << 20  # of a file that describes one image
MAX_LIST_BYTES = 256 << 20

# Hidden files and the litter of archives and file systems.
_SKIPPED_PREFIXES = (".", "__MACOSX", "lost+found")

NOT_UTF8 = "is not UTF-8 text; save it as UTF-8"

Item = TypeVar("Item")
Key = TypeVar("Key")


def progress(items: Iterable[Item], description: str) -> Iterable[Item]:
    """A progress bar that appears only on a terminal, and only once the work has proved long."""
    return tqdm(items, description, leave=False, disable=None, delay=1, unit=" files")


@contextmanager
def open_within(path: str, limit: int, buffering: int = 4096) -> Iterator[BinaryIO]:
    """Open a regular file of at most `limit` bytes."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DatasetError.in_file(path, "is not a file")
        if status.st_size > limit:
            raise DatasetError.in_file(path, f"is larger than the limit of {limit >> 20:,} MiB")
        with open(path, "rb", buffering) as file:
            yield file
    except OSError as error:
        raise DatasetError.in_file(path, f"cannot be read: {error.strerror}") from error


def read_bytes(path: str, limit: int) -> bytes:
    with open_within(path, limit, buffering=0) as file:
        return file.read()


def starts_like(path: str, pattern: re.Pattern[bytes], size: int = 4096) -> bool:
    """Whether the head of a file has the pattern. UTF-16 has it too, so that its reader can name the cause."""
    with suppress(DatasetError), open_within(path, sys.maxsize) as file:
        return pattern.search(file.read(size).replace(b"\0", b"")) is not None
    return False


def read_text(path: str, limit: int) -> str:
    try:
        text = read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DatasetError.in_file(path, NOT_UTF8, error.object.count(b"\n", 0, error.start) + 1) from error
    if "\0" in text:
        raise DatasetError.in_file(path, NOT_UTF8)
    return text


def read_lines(path: str, limit: int) -> list[tuple[int, str]]:
    """The lines of a text file that are not blank, stripped, each with its number."""
    lines = enumerate(read_text(path, limit).splitlines(), 1)
    return [(number, stripped) for number, line in lines if (stripped := line.strip())]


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


def loose_stem(path: str) -> str:
    """A stem as it compares across systems and tools, some of which name the label file of `a.jpg` `a.jpg.xml`."""
    name = name_key(stem(path))
    return name.rpartition(".")[0] if "." in name and suffix(name) in IMAGE_SUFFIXES else name


def group_by(key: Callable[[Item], Key], items: Iterable[Item]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


class FileTree:
    """The visible files under a folder, as sorted absolute paths. Links are followed."""

    def __init__(self, root: str, *, walk: bool = True) -> None:
        self.root = root
        self.own: set[str] = set()  # what fastdet has drawn, which is not among the files
        self.prelabels: list[str] = []  # folders of a model's labels, which are not among the files either
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        self._walked: set[str] = set()
        if walk:
            self.add(root)
            if self.prelabels and not self.images:  # Whoever gives a folder with nothing else means them.
                for folder in self.prelabels:
                    self.add(folder)

    def add(self, folder: str) -> None:
        """Take in a folder that a file of the set points to."""
        if folder not in self._walked:
            self.prelabels = [other for other in self.prelabels if other != folder]
            vars(self).pop("images", None)
            vars(self).pop("image_stems", None)
            self._walk(folder, os.path.realpath(folder), set())

    def files(self, *suffixes: str) -> list[str]:
        return sorted(path for ending in suffixes for path in self._by_suffix.get(ending, ()))

    @cached_property
    def images(self) -> list[str]:
        return self.files(*IMAGE_SUFFIXES)

    @cached_property
    def image_stems(self) -> set[str]:
        return set(map(loose_stem, self.images))

    def _walk(
        self, folder: str, top: str, seen: set[object], split: str | None = None, depth: int = 0, own: bool = False
    ) -> None:
        # A folder that links make reachable twice is read once per split, and a link back up is not followed.
        real = os.path.realpath(folder)
        if folder in self._walked or (real, split) in seen or (depth and (top + os.sep).startswith(real + os.sep)):
            return
        if depth > MAX_FOLDER_DEPTH:
            raise DatasetError.in_file(folder, f"lies deeper than the limit of {MAX_FOLDER_DEPTH} folders")
        seen.add((real, split))
        self._walked.add(folder)
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as error:
            raise DatasetError.in_file(folder, f"cannot be read: {error.strerror}") from error
        if depth and PRELABELS_NOTE in entries:
            self._walked.remove(folder)
            self.prelabels.append(folder)
            return
        unmarked, subfolders = entries if own else unmarked_outputs(entries), []
        for name, entry in entries.items():
            if name.startswith(_SKIPPED_PREFIXES):
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                subfolders.append(entry)
            elif (ending := suffix(name)) in _DRAWN_SUFFIXES and (name in unmarked or is_own(entry)):
                self.own.add(entry.path)
            else:
                self._by_suffix[ending].append(entry.path)
        for entry in sorted(subfolders, key=lambda entry: (entry.is_symlink(), entry.name)):
            self._walk(entry.path, top, seen, mentioned_split(entry.name) or split, depth + 1, entry.name in unmarked)
