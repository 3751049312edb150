"""Scoring a saved model on a data set."""

import os
import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fastdet.data import DatasetError, LabelledImages, Split, read_dataset, read_image
from fastdet.data.files import starts_like
from fastdet.data.splits.names import exact_split
from fastdet.errors import FastdetError, option_name
from fastdet.evaluation.held_out import image_keys, same_images
from fastdet.evaluation.page import Subject, prepare_page, write_page
from fastdet.evaluation.scores import Scores, as_arrays, score_arrays
from fastdet.prediction import Prediction, Predictor
from fastdet.prediction.onnx_format import notes_of
from fastdet.prediction.postprocess import max_detections_for
from fastdet.prediction.results import category_ids_of, coco_rows, json_list
from fastdet.prediction.sources import Frame

_LABELS = re.compile(rb'"(images|annotations|shapes)"\s*:\s*\[')  # of COCO and LabelMe


def evaluate(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str],
    split: str = "val",
    *,
    format: str | None = None,
    min_score: float = 0.01,
    max_detections: int | None = None,
    coco_results: str | os.PathLike[str] | None = None,
    threshold: float | None = None,
    report: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Scores:
    """Scores the model of a run folder, model file or exported file on one split of the data set at `data`.

    Args:
        run: a run folder, a model file or an exported ONNX file.
        data: a data set in any layout. Its classes are matched to the model's by name.
        split: the split to score. Where training had to hold out images to validate on, `val` means those, also after
            the set has grown or shrunk. A `data` that is itself a `val` or `test` folder is scored whole.
        format: as in `read_dataset`. Default: the one that the model was trained on.
        min_score: only detections that score above it count.
        max_detections: the most for one image. Default: twice the objects of the most crowded image, and at least the
            model's cap; with tiles, that many for each tile.
        coco_results: a file for the detections in COCO's results format, with the set's own ids. It never replaces
            labels.
        threshold: the score above which a detection counts for precision, recall, F1 and the report. Default: the one
            above which the model predicts. It is at least `min_score`.
        report: a folder for `index.html`, a page of the model's mistakes.
        overwrite: replace an earlier report.
        **options: those of `Predictor`.

    Raises:
        FastdetError: if an image cannot be read, or an object is of a class that the model lacks. Objects of the
            classes that training left out are dropped instead.

    Example::

        print(fastdet.evaluate("runs/voc", "VOCdevkit", "test").ap50)
    """
    if threshold is not None and not 0 <= threshold <= 1:
        raise FastdetError(f"{option_name('threshold')} must lie in 0..1, got {threshold}")
    if coco_results is not None and starts_like(os.fspath(coco_results), _LABELS, 16 << 20):
        raise FastdetError(f"{coco_results} holds labels, which are never replaced; choose another name")
    page = None if report is None else prepare_page(Path(report), overwrite)
    predictor = Predictor(run, min_score=min_score, max_detections=max_detections, **options)
    notes = notes_of(run)
    images = choose_split(read_as_in_training(data, format, notes, predictor.classes), split, notes.get("held_out", []))
    truths = as_learnt(images, notes, predictor.classes)
    if truths.ignore.all():
        raise FastdetError(f"The {split} split of {data} has no objects to score")

    for index in np.flatnonzero(truths.widths == 0).tolist():
        read_image(truths.paths[index])  # raises now, and not after all the images before it
    predictions = predict_split(predictor, truths, make_room=max_detections is None)
    if coco_results is not None:
        category_ids = category_ids_of(images, predictor.classes)
        with json_list(Path(coco_results)) as add:
            for prediction, record in zip(predictions, truths, strict=True):
                add(coco_rows(prediction, record.image_id, category_ids))
    found, wanted, names = as_arrays(predictions, truths)
    threshold = max(predictor.model_min_score if threshold is None else threshold, min_score)
    scores = score_arrays(found, wanted, names, threshold)
    if page is not None:
        subject = Subject(
            os.path.abspath(run), os.path.abspath(os.path.expanduser(data)), split, truths, predictor.pixel_format
        )
        write_page(page, subject, scores, found, wanted)
    return scores


def as_learnt(images: Split, notes: dict[str, Any], classes: list[str]) -> Split:
    """With the model's labels, and without the objects that its training took for background."""
    return images.without_classes(notes.get("background_classes", [])).with_classes(classes)


def predict_split(predictor: Predictor, truths: Split, *, make_room: bool) -> list[Prediction]:
    """`make_room` raises the predictor's cap on detections to suit the most crowded image."""
    if make_room:
        predictor.max_detections = max(predictor.max_detections, max_detections_for(truths))
    # As frames, so that a file with several pages gives its first alone, which is the one that has labels.
    stream = predictor.stream(Frame(record.path) for record in truths)
    return list(tqdm(stream, "Evaluating", len(truths), leave=False, unit=" images", disable=None))


def choose_split(dataset: LabelledImages, name: str, held_out_keys: list[str]) -> Split:
    wanted, own = exact_split(name), exact_split(os.path.basename(dataset.path))
    note = None
    if wanted == "val":
        with suppress(FastdetError):  # A set with nothing to train on has held nothing out.
            _, held_out, note = dataset.for_training()
    if note and held_out_keys:
        if image_keys(held_out) == held_out_keys:
            return _with_note(held_out, note, dataset)
        everything = dataset.training_pool()
        if found := same_images(held_out_keys)(everything):
            note = f"`val` is {len(found):,} of the {len(held_out_keys):,} images that the run held out"
            return _with_note(everything.subset(found), note, dataset)
        note += "; the set has none of those that the run held out"
    if list(dataset.splits) == ["all"] and own in ("val", "test") and wanted in ("val", own):
        print(f"Note: all the images of {dataset.path} are scored, as its name is a split's.", file=sys.stderr)
        return dataset.splits["all"]
    return _with_note(held_out, note, dataset) if note else dataset.split(name)


def _with_note(images: Split, note: str, dataset: LabelledImages) -> Split:
    print(f"Note: {note}. --split chooses among: {', '.join(dataset.splits)}.", file=sys.stderr)
    return images


def read_as_in_training(
    data: str | os.PathLike[str], format: str | None, notes: dict[str, Any], classes: list[str]
) -> LabelledImages:
    """With another format, seed or training split, the held-out images would be ones that the model has learnt from."""
    read = partial(
        read_dataset, data, format=format, seed=notes.get("seed", 0), keep_unreadable=True, known_classes=classes
    )
    try:
        dataset = read(train_split=notes.get("train_split"))
    except DatasetError:
        raise
    except FastdetError:  # another data set, which lacks the run's training split
        dataset = read()
    if format is None and notes.get("format") in dataset.formats[1:]:
        return read_as_in_training(data, notes["format"], notes, classes)
    return dataset
