"""Labelled images, stored by column.

A split is a handful of arrays rather than a Python object per box. Reading a Python object writes its reference
count, which makes a forked loader worker copy the page that holds it; reading an array does not.
"""

import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastdet.data.class_names import match_classes
from fastdet.errors import FastdetError


@dataclass(frozen=True, eq=False)
class Record:
    """One image and its `n` objects, in the pixels of the upright image. The arrays are the caller's own."""

    path: Path
    width: int
    height: int
    boxes: NDArray[np.float32]  #: `[n,4]`, as `x1, y1, x2, y2`.
    labels: NDArray[np.int64]  #: `[n]`, positions in the split's classes.
    ignore: NDArray[np.bool_]  #: `[n]`. Difficult or crowd, so not trained on, and neither hit nor miss in evaluation.
    crowd: NDArray[np.bool_]  #: `[n]`.
    area: NDArray[np.float32]  #: `[n]`. COCO's own figure where there is one, else the box's.
    image_id: int | str  #: COCO's own id where there is one, else a number from 1 that is unique in the data set.


def _gather_runs(offsets: NDArray[np.int64], runs: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The element positions of the chosen runs, and the offsets that the runs have once gathered."""
    lengths = offsets[runs + 1] - offsets[runs]
    gathered = np.concatenate([[0], np.cumsum(lengths)])
    return np.repeat(offsets[runs] - gathered[:-1], lengths) + np.arange(gathered[-1]), gathered


@dataclass(frozen=True, eq=False)
class PackedStrings:
    """Strings in one buffer. A subset shares the buffer."""

    buffer: NDArray[np.uint8]
    spans: NDArray[np.int64]

    @classmethod
    def pack(cls, strings: Iterable[str]) -> "PackedStrings":
        encoded = [string.encode(errors="surrogatepass") for string in strings]
        offsets = np.cumsum([0, *map(len, encoded)])
        return cls(np.frombuffer(bytearray().join(encoded), np.uint8), np.stack([offsets[:-1], offsets[1:]], axis=1))

    def __getitem__(self, index: int) -> str:
        start, end = self.spans[index]
        return self.buffer[start:end].tobytes().decode(errors="surrogatepass")

    def subset(self, indices: NDArray[np.int64]) -> "PackedStrings":
        return PackedStrings(self.buffer, self.spans[indices])


@dataclass(frozen=True, eq=False, repr=False)
class Split(Sequence[Record]):
    """Labelled images, as a sequence of `Record`.

    The columns `boxes`, `labels`, `ignore`, `crowd` and `area` hold all objects at once, and image `i` owns
    `offsets[i]:offsets[i + 1]`. Forked loader workers share these arrays. Spawned ones, as on macOS and Windows, each
    receive a copy.
    """

    classes: tuple[str, ...]
    category_ids: tuple[int | str | None, ...] | None  #: COCO's id for each class, or None in other formats.
    paths: PackedStrings
    image_ids: PackedStrings  # as JSON, since an id is a number or a string
    widths: NDArray[np.int64]
    heights: NDArray[np.int64]
    offsets: NDArray[np.int64]
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    ignore: NDArray[np.bool_]
    crowd: NDArray[np.bool_]
    area: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.widths)

    def __repr__(self) -> str:
        return f"Split({len(self)} images, {len(self.boxes)} boxes, {len(self.classes)} classes)"

    def __iter__(self) -> Iterator[Record]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "Split": ...
    def __getitem__(self, index: int | slice) -> "Record | Split":
        if isinstance(index, slice):
            return self.subset(np.arange(len(self))[index])
        index = range(len(self))[operator.index(index)]
        objects = slice(self.offsets[index], self.offsets[index + 1])
        return Record(
            path=Path(self.paths[index]),
            width=int(self.widths[index]),
            height=int(self.heights[index]),
            image_id=json.loads(self.image_ids[index]),
            **{name: column.copy() for name, column in self._object_columns(objects).items()},
        )

    @property
    def image_indices(self) -> NDArray[np.int64]:
        """For each object, the position of its image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def normalized_boxes(self) -> NDArray[np.float32]:
        """Every box in 0..1 of its image."""
        sizes = np.stack([self.widths, self.heights] * 2, axis=1).astype(np.float32)
        return self.boxes / sizes[self.image_indices]

    def subset(self, indices: ArrayLike) -> "Split":
        """The images at these positions, in this order."""
        chosen = np.arange(len(self))[np.asarray(indices, dtype=np.int64)]
        objects, offsets = _gather_runs(self.offsets, chosen)
        return replace(
            self,
            paths=self.paths.subset(chosen),
            image_ids=self.image_ids.subset(chosen),
            widths=self.widths[chosen],
            heights=self.heights[chosen],
            offsets=offsets,
            **self._object_columns(objects),
        )

    def with_classes(self, names: Sequence[str]) -> "Split":
        """The same images, labelled by position in `names`.

        Raises:
            FastdetError: If an object's class is not among them.
        """
        new_labels = [-1 if label is None else label for label in match_classes(self.classes, names)]
        labels = np.array(new_labels, dtype=np.int64)[self.labels]
        if unknown := [self.classes[label] for label in np.unique(self.labels[labels < 0])]:
            images = np.unique(self.image_indices[labels < 0])
            files = ", ".join(self.paths[index] for index in images[:5]) + (", ..." if len(images) > 5 else "")
            raise FastdetError(f"the data has the classes {unknown}, which are not among {list(names)}, in {files}")
        if (ids := self.category_ids) is not None:
            ids = tuple(None if label is None else ids[label] for label in match_classes(names, self.classes))
        return replace(self, classes=tuple(names), category_ids=ids, labels=labels)

    def without_classes(self, names: Sequence[str]) -> "Split":
        """The same images and classes, without the objects of these classes."""
        kept = ~np.isin(self.labels, [label for label in match_classes(names, self.classes) if label is not None])
        offsets = np.concatenate([[0], kept.cumsum()])[self.offsets]
        return replace(self, offsets=offsets, **self._object_columns(np.flatnonzero(kept)))

    def _object_columns(self, objects: slice | NDArray[np.int64]) -> dict[str, Any]:
        return {name: getattr(self, name)[objects] for name in ("boxes", "labels", "ignore", "crowd", "area")}
