"""Which file each input is drawn to, settled before any work so that nothing is ever written over."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fastdet.data.files import name_key
from fastdet.drawing import PICTURE_SUFFIXES
from fastdet.errors import FastdetError
from fastdet.prediction.sources import files_in, page_count
from fastdet.prediction.video import is_video

DETECTIONS_FILE = "detections.json"
COCO_FILE = "coco_results.json"
PRELABELS_FOLDER = "prelabels"


class FreeNames:
    """Hands out each name once, also where letter case does not count. Later ones are numbered: `a.jpg`, `a-2.jpg`."""

    def __init__(self, key: Callable[[Path], str] = lambda name: name_key(str(name))) -> None:
        self._key = key
        self._taken: set[str] = set()
        self._clashes: Counter[Path] = Counter()

    def take(self, wanted: Path) -> Path:
        free = wanted
        while self._key(free) in self._taken:
            self._clashes[wanted] += 1
            free = wanted.with_stem(f"{wanted.stem}-{self._clashes[wanted] + 1}")
        self._taken.add(self._key(free))
        return free


def find_inputs(paths: Iterable[Path]) -> dict[Path, Path]:
    """Each image and video once, with its path below the folder given."""
    inputs: dict[Path, Path] = {}
    for file, name in _inputs(paths):
        inputs.setdefault(file, name)
    if not inputs:
        raise FastdetError("There are no images or videos to predict on")
    return inputs


def plan_pictures(inputs: dict[Path, Path], out: Path) -> dict[Path, list[Path]]:
    """Each input file with its own name in `out`.

    An image with several pages gets a folder instead, with a picture for each.
    """
    plan: dict[Path, list[Path]] = {}
    names = FreeNames()
    for file, name in inputs.items():
        if name_key(name.parts[0]) == PRELABELS_FOLDER:  # No drawing may replace an image among the pre-labels.
            name = Path(f"{name.parts[0]}-2", *name.parts[1:])
        if (pages := 1 if is_video(file) else page_count(file)) == 1:
            plan[file] = [out / names.take(_writable(name))]
        else:
            folder = out / names.take(name.with_name(f"{name.name}.frames"))
            plan[file] = [folder / f"{page}.png" for page in range(pages)]
    return plan


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    existing = [output for output in outputs if os.path.lexists(output)]
    if not existing:
        return
    originals = {_identity(file) for file in inputs} - {None}
    for output in existing:
        if _identity(output) in originals:
            raise FastdetError(f"{output} is one of the inputs and would be written over; choose another --out")
    if not overwrite:
        raise FastdetError(f"{existing[0]} already exists; choose another --out, or replace it with --overwrite")


def _inputs(paths: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
    for path in paths:
        if path.is_dir():
            yield from ((file, file.relative_to(path)) for file in files_in(path))
        elif path.exists():
            yield path, Path(path.name)
        else:
            raise FastdetError(f"{path}: no such file or folder")


def _writable(name: Path) -> Path:
    if is_video(name):
        return name.with_suffix(".mp4")
    return name if name.suffix.lower() in PICTURE_SUFFIXES else name.with_suffix(".png")


def _identity(file: Path) -> tuple[int, int] | None:
    """What a file shares with its links and its other spellings."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
