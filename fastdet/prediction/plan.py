"""Which file each input is drawn to, settled before any work so that nothing is ever written over."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastdet.data.files import name_key
from fastdet.drawing import PICTURE_SUFFIXES
from fastdet.errors import FastdetError
from fastdet.prediction.sources import files_in, page_count
from fastdet.prediction.video import is_video

DETECTIONS_FILE = "detections.json"
COCO_FILE = "coco_results.json"


def plan_pictures(paths: Iterable[Path], out: Path) -> dict[Path, list[Path]]:
    """Each input file with its own name in `out`: its path below the folder given, numbered if that is taken.

    An image with several pages gets a folder instead, with a picture for each.
    """
    plan: dict[Path, list[Path]] = {}
    taken: set[str] = set()
    clashes: Counter[Path] = Counter()
    for file, name in _inputs(paths):
        if file not in plan:
            pages = 1 if is_video(file) else page_count(file)
            wanted = free = _writable(name) if pages == 1 else name.with_name(f"{name.name}.frames")
            while name_key(str(free)) in taken:
                clashes[wanted] += 1
                free = wanted.with_stem(f"{wanted.stem}-{clashes[wanted] + 1}")
            taken.add(name_key(str(free)))
            plan[file] = [out / free] if pages == 1 else [out / free / f"{page}.png" for page in range(pages)]
    if not plan:
        raise FastdetError("There are no images or videos to predict on")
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
