"""Atomic file writes: readers see the old file or the whole new one, whatever happens meanwhile."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdet.errors import FastdetError

_PREFIX = ".fastdet-"
_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to; it replaces `path` only if the block ends without an error.

    The temporary file has the final file's name, so writers that choose a format by suffix work. The parent folder
    must exist. An `OSError`, such as a full disk, becomes a `FastdetError` that names `path`.
    """
    path = Path(path)
    try:
        with tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, path.parent) as folder:
            temporary = Path(folder, path.name)
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())  # else a power cut could leave the new name on an empty file
            temporary.replace(path)
    except OSError as error:
        raise FastdetError(f"Cannot write {path}: {error.strerror or error}") from error


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """As `atomic_write`, for a new folder. One that holds files is never replaced, and one left empty is not made."""
    try:
        with tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, path.parent) as folder:
            (temporary := Path(folder, path.name)).mkdir()
            yield temporary
            if any(temporary.iterdir()):
                temporary.rename(path)
    except OSError as error:
        raise FastdetError(f"Cannot write {path}: {error.strerror or error}") from error


def remove_partial_writes(folder: Path) -> None:
    """Delete what `atomic_write` left in `folder` when its process was killed."""
    for leftover in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        shutil.rmtree(leftover, ignore_errors=True)
