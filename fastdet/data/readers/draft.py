"""What a reader found, as written, before the checks that every format shares."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data.problems import DatasetError, Problem
from fastdet.data.readers.classes import Classes
from fastdet.data.splits.names import STANDARD_SPLITS

# One row per object, all float64 so that rows can be appended to a flat buffer. A line of 0 means none.
OBJECT_ROW = np.dtype(
    [("box", "f8", 4), *((name, "f8") for name in ("image", "label", "line", "ignore", "crowd", "area"))]
)
NO_SPLIT = "is in no split"

Size = tuple[float, float]


class DraftImage(NamedTuple):
    path: str
    label_file: str | None
    declared_size: Size = (0, 0)
    image_id: int | str | None = None


class Draft:
    """Readers fill this in, and leave opening the images and judging the boxes to `build_records`.

    Boxes are corners in the format's own units: pixels from 1 for VOC, fractions for YOLO, and else pixels.
    """

    def __init__(self, format: str) -> None:
        self.format = format
        self.classes = Classes()
        self.images: list[DraftImage] = []
        self.members: dict[str, list[int]] = defaultdict(list)
        self.category_ids: dict[str, dict[int, int | str]] = {}  # by split, then by label
        self.problems: list[Problem] = []
        self.left_out: dict[str, str] = {}  # images and label files, with the reason
        self.box_reasons: dict[str, int] = {}
        self._objects = array("d")

    @property
    def objects(self) -> NDArray[np.void]:
        return np.frombuffer(self._objects, OBJECT_ROW)

    def add_image(self, image: DraftImage, splits: Iterable[str]) -> int:
        for split in splits:
            self.members[split].append(len(self.images))
        self.images.append(image)
        return len(self.images) - 1

    def no_image(self, reason: str) -> int:
        """A negative stand-in for the image of a box that is left out, by which the box is still counted."""
        return self.box_reasons.setdefault(reason, -1 - len(self.box_reasons))

    def add_object(self, image: int, box: Sequence[float], label: int, line: int, difficult: bool = False) -> None:
        self._objects.fromlist([*box, image, label, line, difficult, False, math.nan])

    def add_objects(self, rows: NDArray[np.void]) -> None:
        self._objects.frombytes(rows.tobytes())

    def leave_out(self, paths: Iterable[str], reason: str) -> None:
        for path in paths:
            self.left_out.setdefault(path, reason)

    def report(self, file: str, cause: str, line: int | None = None, *, fatal: bool = False) -> None:
        self.problems.append(Problem(file, cause, line, fatal))

    @contextmanager
    def collecting_errors(self) -> Iterator[None]:
        """Carry on past a broken file, so that the user hears of them all at once."""
        try:
            yield
        except DatasetError as error:
            self.problems += error.problems


def split_for_the_rest(named_splits: set[str]) -> str | None:
    """The split of the images that no list, folder or file name places. Beside a training split they have none."""
    if not named_splits:
        return "all"
    if named_splits & {"train", "trainval"}:
        return None
    return "train" if named_splits <= set(STANDARD_SPLITS) else "unlisted"
