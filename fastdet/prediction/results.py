"""Predictions as JSON: our own rows, and COCO's."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastdet.data import Split
from fastdet.data.class_names import match_classes
from fastdet.files import atomic_write
from fastdet.prediction.prediction import Prediction

Row = dict[str, Any]
CocoId = int | str


@contextmanager
def json_list(path: Path) -> Iterator[Callable[[Iterable[Row]], None]]:
    """Yields a function that adds rows to a JSON list, one a line, so that no row stays in memory."""
    with atomic_write(path) as temporary, temporary.open("w", encoding="ascii") as file:
        separator = ""

        def add(rows: Iterable[Row]) -> None:
            nonlocal separator
            for row in rows:
                file.write(f"{separator}\n{json.dumps(row)}")
                separator = ","

        file.write("[")
        yield add
        file.write("\n]\n")


def detection_rows(prediction: Prediction) -> Iterator[Row]:
    where: Row = {"image": str(prediction.path)} | ({} if prediction.frame is None else {"frame": prediction.frame})
    for name, score, box in zip(prediction.names, prediction.scores.tolist(), prediction.boxes.tolist(), strict=True):
        yield where | {"label": name, "score": score, "box": box}


def coco_rows(prediction: Prediction, image_id: CocoId, category_ids: Sequence[CocoId | None]) -> Iterator[Row]:
    """Detections of a class that has no id are left out."""
    columns = (prediction.labels.tolist(), prediction.scores.tolist(), prediction.boxes.tolist())
    for label, score, (x1, y1, x2, y2) in zip(*columns, strict=True):
        if (category_id := category_ids[label]) is not None:
            yield {"image_id": image_id, "category_id": category_id, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}


def category_ids_of(split: Split, classes: Sequence[str]) -> list[CocoId | None]:
    """The split's id for each of `classes`: COCO's own, or in the other layouts the class's position from 1."""
    own_ids = split.category_ids or range(1, len(split.classes) + 1)
    return [None if label is None else own_ids[label] for label in match_classes(classes, split.classes)]
