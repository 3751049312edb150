"""Keeping a run folder to one training at a time."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fastdet.errors import FastdetError

_LOCK_FILE_NAME = ".fastdet.lock"
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


@contextmanager
def lock_folder(folder: Path) -> Iterator[bool]:
    """Make `folder` and lock it, or refuse at once. Yields False on a file system without locks.

    The system frees the lock when the process ends, however it does. filelock closes the descriptor in forked
    children, so orphaned loader workers do not hold it. Folders that were made for nothing are removed again.
    """
    file = folder.absolute() / _LOCK_FILE_NAME
    # The soft kind of lock is the file's mere presence, which would outlive a run killed on another machine.
    lock = FileLock(file, blocking=False, fallback_to_soft=False)
    with ExitStack() as undo:
        try:
            if folder.exists() and not folder.is_dir():
                raise FastdetError(f"{folder} is a file; the run needs a folder")
            undo.callback(_remove_empty, [path for path in file.parents if not path.exists()])
            folder.mkdir(parents=True, exist_ok=True)
            undo.enter_context(lock)
        except Timeout:
            raise FastdetError(
                f"{folder} is in use by another training. Wait for it to end, stop it, or choose another folder."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE or not file.exists():
                raise FastdetError(f"Cannot write to {folder}: {error.strerror}") from error
        try:
            yield lock.is_locked
        finally:
            # Safe while the lock is held: filelock rejects a lock that it wins on a deleted file.
            with suppress(OSError):
                file.unlink()


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
