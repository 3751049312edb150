"""What a reader found, as written, and the checks that turn it into the records that every layout shares."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data.class_names import ClassNames
from fastdet.data.problems import DatasetError, Problem

# One row per object. `line` is 0 and `area` NaN where the layout has none.
OBJECT_ROW = np.dtype(
    [
        ("image", "i8"),
        ("box", "f8", 4),
        ("label", "i8"),
        ("difficult", "?"),
        ("crowd", "?"),
        ("area", "f8"),
        ("line", "i8"),
    ]
)


class DraftImage(NamedTuple):
    path: str
    annotation_file: str
    declared_size: tuple[float, float] = (0, 0)
    image_id: int | str | None = None


@dataclass
class Draft:
    """Readers fill this in, and leave opening the images and judging the boxes to `build_records`."""

    coordinates: Literal["pixels", "pixels from 1", "fractions"]
    classes: ClassNames = field(default_factory=ClassNames)
    images: list[DraftImage] = field(default_factory=list)
    objects: NDArray[np.void] = field(default_factory=lambda: np.empty(0, OBJECT_ROW))
    members: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    category_ids: dict[str, tuple[int | str | None, ...]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def add_image(self, image: DraftImage, *splits: str) -> int:
        index = len(self.images)
        self.images.append(image)
        for split in splits:
            self.members[split].append(index)
        return index

    def report(self, file: str, cause: str, line: int | None = None, *, fatal: bool = False) -> None:
        self.problems.append(Problem(file, cause, line, fatal))

    @contextmanager
    def collecting_errors(self) -> Iterator[None]:
        """Carry on past a broken file, so that the user hears of them all at once."""
        try:
            yield
        except DatasetError as error:
            self.problems += error.problems

    def split_members(self) -> dict[str, NDArray[np.int64]]:
        """Each split's images. Those of no split are `all` if there is no other, and else `unlisted`."""
        members = {name: np.unique(indices) for name, indices in self.members.items() if indices}
        listed = np.zeros(len(self.images), dtype=bool)
        for indices in members.values():
            listed[indices] = True
        name = "unlisted" if members else "all"
        listed[members.get(name, [])] = False
        return members if listed.all() else {**members, name: np.flatnonzero(~listed)}
