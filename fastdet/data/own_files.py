"""The pictures, videos and pre-labels that fastdet makes. People keep them in data folders, where they are not data."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

# The last bytes of each, so the mark survives moving and renaming. Viewers ignore it, and in MP4 it is an empty box.
_MARK = b"\0\0\0\x18freedrawn by fastdet"
# In a folder of pre-labels, until a person has corrected them and deletes it.
PRELABELS_NOTE = "MODEL-LABELLED.md"


def mark_as_own(path: Path) -> None:
    with path.open("ab") as file:
        file.write(_MARK)


def is_own(entry: os.DirEntry[str] | Path) -> bool:
    with suppress(OSError):  # Whoever reads the file names the cause.
        if entry.is_file():
            file = os.open(entry, os.O_RDONLY)  # `open` takes twice as long, and every image comes here
            try:
                os.lseek(file, -len(_MARK), os.SEEK_END)
                return os.read(file, len(_MARK)) == _MARK
            finally:
                os.close(file)
    return False


def unmarked_outputs(names: Collection[str]) -> Collection[str]:
    """Among the names in a folder, those that release 0.1.1 drew, before there was a mark."""
    if ".fastdet-predictions" in names:
        return names
    return ["curves.png"] if "settings.json" in names and "log.csv" in names else []
