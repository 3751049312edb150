"""The error report: one HTML page with its pictures inside it, no scripts, and a size that the data cannot raise."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdet.data import Split
from fastdet.data.class_names import tidy
from fastdet.drawing import class_colour
from fastdet.errors import FastdetError, option_name
from fastdet.evaluation.inputs import Found, Truths
from fastdet.evaluation.mistakes import BACKGROUND, LOOSE_IOU, Outcome, confusion, review
from fastdet.evaluation.page.charts import precision_against_recall, threshold_chart
from fastdet.evaluation.page.examples import worst_examples
from fastdet.evaluation.page.tables import class_rows, confusion_matrix, frequent_confusions
from fastdet.evaluation.scores import Scores
from fastdet.files import atomic_write
from fastdet.pixel_format import PixelFormat
from fastdet.wording import counted, shortened

PAGE_FILE = "index.html"
_MOST_CLASS_CURVES = 8
_LONGEST_NAME = 120


class Subject(NamedTuple):
    """What was scored. Paths are absolute, but the page shows only their names."""

    model: str
    data: str
    split: str
    images: Split
    pixel_format: PixelFormat


def prepare_page(folder: Path, overwrite: bool) -> Path:
    """Where the page will be. Makes its folder, so that a bad one shows before the work."""
    if os.path.lexists(page := folder / PAGE_FILE) and not overwrite:
        raise FastdetError(
            f"{page} already exists; choose another folder, or replace it with {option_name('overwrite')}"
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FastdetError(f"Cannot make the folder {folder}: {error.strerror}") from error
    return page


def write_page(page: Path, subject: Subject, scores: Scores, found: Sequence[Found], truths: Sequence[Truths]) -> None:
    import jinja2

    classes = subject.images.classes
    names = [shortened(tidy(name), _LONGEST_NAME) for name in classes]
    reviews = [review(*image, scores.threshold) for image in zip(found, truths, strict=True)]
    counts = confusion(reviews)
    by_label = {label: scores.per_class[name] for label, name in enumerate(classes) if name in scores.per_class}
    largest = sorted(by_label, key=lambda label: -by_label[label].objects)[:_MOST_CLASS_CURVES]
    outcomes = Counter(np.concatenate([image.found_outcomes for image in reviews]).tolist())
    outcomes.update(np.concatenate([image.truth_outcomes[image.missed] for image in reviews]).tolist())

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"counted": counted, "shortened": shortened, "number": "{:,}".format}
    environment.filters["figure"] = lambda value: "\N{EN DASH}" if value is None else f"{value:.3f}"
    text = environment.get_template("page.html").render(
        model_name=_model_name(Path(subject.model)),
        data_name=os.path.basename(subject.data),
        split=subject.split,
        scores=scores,
        objects=sum(row.objects for row in by_label.values()),
        detections=sum(count for (_, predicted), count in counts.items() if predicted != BACKGROUND),
        outcomes={outcome.name: outcomes[outcome] for outcome in Outcome},
        loose_iou=LOOSE_IOU,
        matrix=confusion_matrix(counts, names),
        confusions=frequent_confusions(counts, names),
        classes=class_rows(by_label, counts, names, scores.threshold),
        overall=precision_against_recall(scores.curve, scores.threshold),
        class_curves=[
            (names[label], _css_colour(label), precision_against_recall(by_label[label].curve, scores.threshold))
            for label in (sorted(largest) if len(largest) > 1 else ())
        ],
        by_threshold=threshold_chart(scores.curve),
        flawed=sum(image.mistakes > 0 for image in reviews),
        examples=worst_examples(reviews, subject.images, names, subject.data, subject.pixel_format),
    )
    with atomic_write(page) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")  # a file's name may be in no encoding


def _model_name(model: Path) -> str:
    return model.parent.name if model.name == "model.safetensors" else model.name


def _css_colour(label: int) -> str:
    """As in pictures, but dark enough for a thin line on white."""
    return "#" + bytes(round(0.8 * part) for part in class_colour(label)).hex()
