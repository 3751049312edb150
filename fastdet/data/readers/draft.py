"""What a reader found, as written, before the checks that every layout shares."""

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data.class_names import ClassNames
from fastdet.data.files import group_by_folder
from fastdet.data.problems import DatasetError, Problem
from fastdet.data.splits.names import STANDARD_SPLITS, split_rank

Layout = Literal["voc", "coco", "yolo"]

# One row per object, all float64 so that rows can be appended to a flat buffer. A line of 0 means none.
OBJECT_ROW = np.dtype(
    [("box", "f8", 4), *((name, "f8") for name in ("image", "label", "line", "ignore", "crowd", "area"))]
)

_NAMES_PER_FOLDER = 5


class DraftImage(NamedTuple):
    path: str
    annotation_file: str
    declared_size: tuple[float, float] = (0, 0)
    image_id: int | str | None = None


class Draft:
    """Readers fill this in, and leave opening the images and judging the boxes to `build_records`.

    Boxes are corners in the layout's own units: pixels from 1 for VOC, pixels for COCO, fractions for YOLO.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.classes = ClassNames()
        self.images: list[DraftImage] = []
        self.members: dict[str, list[int]] = defaultdict(list)
        self.category_ids: dict[str, dict[int, int | str]] = {}  # by split, then by label
        self.problems: list[Problem] = []
        self._objects = array("d")

    @property
    def objects(self) -> NDArray[np.void]:
        """A writable view of the rows."""
        return np.frombuffer(self._objects, OBJECT_ROW)

    def add_image(self, image: DraftImage, splits: Iterable[str]) -> int:
        index = len(self.images)
        self.images.append(image)
        self.add_to_splits(index, splits)
        return index

    def add_to_splits(self, image: int, splits: Iterable[str]) -> None:
        for split in splits:
            self.members[split].append(image)

    def add_object(self, image: int, box: Sequence[float], label: int, line: int, difficult: bool = False) -> None:
        self._objects.fromlist([*box, image, label, line, difficult, False, math.nan])

    def add_objects(self, rows: NDArray[np.void]) -> None:
        self._objects.frombytes(rows.tobytes())

    def report(self, file: str, cause: str, line: int | None = None, *, fatal: bool = False) -> None:
        self.problems.append(Problem(file, cause, line, fatal))

    def report_skipped(self, paths: Iterable[str], cause: str) -> None:
        """One problem per file, or per folder where that would be a long list."""
        for folder, files in group_by_folder(paths).items():
            if len(files) <= _NAMES_PER_FOLDER:
                self.problems += [Problem(file, f"{cause}; skipped") for file in files]
            else:
                names = ", ".join(map(os.path.basename, files[:_NAMES_PER_FOLDER]))
                self.report(folder, f"each of {len(files):,} images ({names}, ...) {cause}; skipped")

    @contextmanager
    def collecting_errors(self) -> Iterator[None]:
        """Carry on past a broken file, so that the user hears of them all at once."""
        try:
            yield
        except DatasetError as error:
            self.problems += error.problems

    def settle_splits(self, splits_by_image: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
        """Give the images of no split their place, and order all with training images first."""
        rest = split_for_the_rest({name for names in splits_by_image.values() for name in names})
        if rest is None:
            self.report_skipped((image for image, names in splits_by_image.items() if not names), "is in no split")
        settled = {image: names or [rest or ""] for image, names in splits_by_image.items() if names or rest}
        return dict(sorted(settled.items(), key=lambda item: (min(map(split_rank, item[1])), item[0])))


def split_for_the_rest(named_splits: set[str]) -> str | None:
    """The split of the images that no list, folder or file name places. Beside a training split they have none."""
    if not named_splits:
        return "all"
    if named_splits & {"train", "trainval"}:
        return None
    return "train" if named_splits <= set(STANDARD_SPLITS) else "unlisted"
