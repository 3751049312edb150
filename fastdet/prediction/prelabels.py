"""Pre-labels: a model's detections as a data set of their own, for a person to correct."""

import os
import re
import shutil
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np

from fastdet.data import IMAGE_SUFFIXES
from fastdet.data.class_names import tidy
from fastdet.data.files import name_key
from fastdet.data.own_files import PRELABELS_NOTE, is_own
from fastdet.errors import FastdetError, option_name
from fastdet.files import atomic_folder
from fastdet.prediction.label_formats import WRITERS, LabelledImage
from fastdet.prediction.plan import FreeNames
from fastdet.prediction.prediction import Prediction

LabelFormat = Literal["yolo", "voc", "coco"]

_NOT_TEXT = re.compile(r"[\ud800-\udfff\ufeff\ufffe\uffff]")  # which UTF-8, XML or a list of names cannot hold
# What would break a line of a list or a path on Windows, hide a file, start a comment, or pass for a suffix.
_TAKEN_FOR_SUFFIXES = "|".join(ending[1:] for ending in sorted({*IMAGE_SUFFIXES, ".json", ".txt", ".xml"}))
_UNSAFE = re.compile(
    rf'[\x00-\x1f\x7f-\x9f\u2028\u2029\\"<>:|?*]|^[\s.#]|\s$|\.(?=({_TAKEN_FOR_SUFFIXES})$)'
    r"|(?<=^__MACOS)X|(?<=^lost)\+",
    re.IGNORECASE,
)
_LONGEST_STEM_BYTES = 200
_NOTE = f"""\
These labels were made by a model, with `fastdet predict --labels`. Correct them before you train on them.

While this file is here, fastdet reads this folder only on its own, and passes it over inside a larger data set.
Delete {PRELABELS_NOTE} once the labels are corrected.
"""


class Prelabels:
    """Making one checks all that can be known before the first prediction."""

    def __init__(self, format: str, folder: Path, inputs: dict[Path, Path], classes: Sequence[str]) -> None:
        if format not in WRITERS:
            raise FastdetError(f"{option_name('labels')} must be one of {', '.join(WRITERS)}; got {format!r}")
        # Nothing shows whether a person has gone through a file and found it right, so not even `overwrite` counts.
        if os.path.lexists(folder):
            raise FastdetError(
                f"{folder} already exists, and labels are never replaced, as someone may have corrected them; "
                f"choose another {option_name('out')}, or move or delete that folder"
            )
        if drawing := next(filter(is_own, inputs), None):
            raise FastdetError(f"{drawing} was drawn by fastdet, so it cannot be trained on; give the original image")
        self._classes = [tidy(name) for name in classes]
        for label, name in enumerate(self._classes):
            if not name or _NOT_TEXT.search(name):
                raise FastdetError(f"A label file cannot hold the model's class name {classes[label]!r}")
        self.folder, self._writer = folder, WRITERS[format]
        names = FreeNames(lambda name: name_key(name.stem))  # Tools pair an image with its labels by stem alone.
        names.take(Path("classes.txt"))
        self._names = {file: names.take(_flat_name(name)) for file, name in inputs.items()}

    @contextmanager
    def writing(self) -> Iterator[Callable[[Prediction], None]]:
        """Yields a function that adds an image. The folder appears once it is whole, and not at all without images."""
        with atomic_folder(self.folder) as root:
            writer = self._writer(root, self._classes)
            images = root / writer.image_folder

            def add(prediction: Prediction) -> None:
                assert prediction.path is not None
                name = self._names[prediction.path]
                images.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(prediction.path, images / name)  # A link would let an editor change the original.
                writer.add(LabelledImage(name, *prediction.size, _objects(prediction)))

            yield add
            if images.exists():
                writer.finish()
                (root / PRELABELS_NOTE).write_text(_NOTE, encoding="utf-8")


def _flat_name(name: Path) -> Path:
    """`day 1/IMG.JPG` gives `day 1_IMG.jpg`, since Label Studio's converter skips subfolders and capital suffixes."""
    ending = name.suffix.lower()
    # Images are recognised by content, but only found by suffix.
    parts, ending = (name.with_suffix("").parts, ending) if ending in IMAGE_SUFFIXES else (name.parts, ".jpg")
    stem = _NOT_TEXT.sub("_", unicodedata.normalize("NFC", "_".join(parts)))
    stem = stem.encode()[-_LONGEST_STEM_BYTES:].decode(errors="ignore")
    return Path(_UNSAFE.sub("_", stem) + ending)


def _objects(prediction: Prediction) -> list[tuple[int, list[float]]]:
    """To a hundredth of a pixel, and without slivers of a pixel or less, which Pascal VOC cannot tell from nothing."""
    boxes = prediction.boxes.double().numpy().round(2)
    kept = (np.round(boxes[:, 2:] - boxes[:, :2], 2) > 1).all(axis=1)
    return list(zip(prediction.labels.numpy()[kept].tolist(), boxes[kept].tolist(), strict=True))
