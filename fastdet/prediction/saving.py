"""Predicting on files into a folder of pictures and JSON."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fastdet.data import read_dataset
from fastdet.data.images.decoding import Pixels
from fastdet.drawing import draw_in_place, save_picture
from fastdet.errors import FastdetError
from fastdet.prediction.pipeline import ahead, thread_count, thread_pool
from fastdet.prediction.plan import (
    COCO_FILE,
    DETECTIONS_FILE,
    PRELABELS_FOLDER,
    check_outputs,
    find_inputs,
    plan_pictures,
)
from fastdet.prediction.prediction import Prediction
from fastdet.prediction.predictor import Predictor
from fastdet.prediction.prelabels import LabelFormat, Prelabels
from fastdet.prediction.results import CocoId, Row, category_ids_of, coco_rows, detection_rows, json_list
from fastdet.prediction.sources import Frame
from fastdet.prediction.video import is_video, video_facts, write_video

AnyPath = str | os.PathLike[str]
Results = Iterator[tuple[Frame, Prediction]]

_MOST_PIXELS_PER_THREAD = 32 << 20  # A larger image is saved before the next is taken.


@dataclass
class PredictionReport:
    """What `predict_files` did."""

    detections_path: Path
    images: int = 0
    frames: dict[Path, int] = field(default_factory=dict)  #: of each video, animation and TIFF stack
    detections: int = 0
    best_score: float = 0.0  #: the highest of all, also if it is below `min_score`
    #: files that reached `max_detections`, and in how many frames
    capped: dict[Path, int] = field(default_factory=dict)
    failures: list[FastdetError] = field(default_factory=list)  #: one per file that could not be read
    prelabels_path: Path | None = None

    def count(self, prediction: Prediction) -> None:
        if prediction.frame is None or prediction.path is None:
            self.images += 1
        else:
            self.frames[prediction.path] = prediction.frame + 1
        self.best_score = max(self.best_score, prediction.best_score)
        self.detections += len(prediction)
        if prediction.capped and prediction.path:
            self.capped[prediction.path] = self.capped.get(prediction.path, 0) + 1


def predict_files(
    predictor: Predictor,
    paths: AnyPath | Iterable[AnyPath],
    out: AnyPath,
    *,
    pictures: bool = True,
    captions: bool = True,
    labels: LabelFormat | None = None,
    coco: bool = False,
    ids_from: AnyPath | None = None,
    format: str | None = None,
    overwrite: bool = False,
) -> PredictionReport:
    """Writes `detections.json` and a picture or video with boxes for each image or video in `paths` into `out`.

    Args:
        predictor: as `fastdet.load` gives.
        paths: images, videos or folders of them. An unreadable file is listed in the report, and the rest are done.
        out: the folder for the results.
        pictures: draw the boxes.
        captions: write names and scores where they hide no object.
        labels: add the folder `prelabels`, a data set in this format for a person to correct. It is never replaced.
        coco: add `coco_results.json`, with file and class names for ids.
        ids_from: add that file with the image and category ids of this data set.
        format: as in `read_dataset`, for `ids_from`.
        overwrite: replace earlier results. Inputs are never written over.
    """
    out = Path(out)
    inputs = find_inputs(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))
    plan = plan_pictures(inputs, out)
    images = [file for file in plan if not is_video(file)]
    videos = {file: video_facts(file) for file in plan if is_video(file)}
    writers: dict[Path, Callable[[Prediction], Iterable[Row]]] = {out / DETECTIONS_FILE: detection_rows}
    sequence = next((file for file, pages in plan.items() if file in videos or len(pages) > 1), None)
    if sequence and (labels or coco or ids_from is not None):
        subject = "Pre-labels" if labels else "COCO results"
        raise FastdetError(f"{subject} are for images, but {sequence} is a video or has several pages")
    prelabels = None if labels is None else Prelabels(labels, out / PRELABELS_FOLDER, inputs, predictor.classes)
    if coco or ids_from is not None:
        writers[out / COCO_FILE] = _coco_writer(images, predictor.classes, ids_from, format)
    outputs = [*writers, *(chain(*plan.values()) if pictures else ())]
    check_outputs(outputs, plan, overwrite)
    for folder in sorted({output.parent for output in outputs}):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FastdetError(f"Cannot make the folder {folder}: {error.strerror}") from error

    report = PredictionReport(out / DETECTIONS_FILE)
    with ExitStack() as stack:
        lists = [(stack.enter_context(json_list(path)), rows) for path, rows in writers.items()]
        add_labels = stack.enter_context(prelabels.writing()) if prelabels else None
        total = sum(len(plan[file]) for file in images) + sum(video.frames for video in videos.values())
        bar = stack.enter_context(tqdm(desc="Predicting", total=total, unit=" images", leave=False, disable=None))

        def results(files: list[Path]) -> Results:
            for frame, prediction in predictor.stream_with_frames(files, report.failures.append):
                for add, rows in lists:
                    add(rows(prediction))
                if add_labels:
                    add_labels(prediction)
                report.count(prediction)
                bar.update()
                yield frame, prediction

        if pictures:
            _save_pictures(results(images), plan, captions)
            for file, video in videos.items():
                drawn = (_draw(*result, captions=captions) for result in results([file]))
                write_video(drawn, plan[file][0], video.rate)
        else:
            deque(results([*images, *videos]), maxlen=0)
    report.prelabels_path = prelabels.folder if prelabels and report.images else None
    return report


def _draw(frame: Frame, prediction: Prediction, *, captions: bool) -> Pixels:
    """On the frame's own pixels, which nobody needs after this."""
    picture = np.require(frame.read(), requirements=("C", "W"))
    names = prediction.names if captions else None
    return draw_in_place(picture, prediction.boxes, prediction.labels, names, prediction.scores)


def _save_pictures(results: Results, plan: dict[Path, list[Path]], captions: bool) -> None:
    """Each thread decodes its image again: holding whole photos for a GPU's batches would take gigabytes."""

    def save(frame: Frame, prediction: Prediction) -> None:
        assert frame.path is not None
        save_picture(_draw(frame, prediction, captions=captions), plan[frame.path][frame.number or 0], consume=True)

    def start(pool: ThreadPoolExecutor, frame: Frame, prediction: Prediction) -> Future[None] | None:
        if math.prod(prediction.size) > _MOST_PIXELS_PER_THREAD:
            save(frame, prediction)
            return None
        return pool.submit(save, frame, prediction)

    with thread_pool() as pool:
        for saved in ahead(filter(None, (start(pool, *result) for result in results)), 8 * thread_count()):
            saved.result()


def _coco_writer(
    images: list[Path], classes: list[str], ids_from: AnyPath | None, format: str | None
) -> Callable[[Prediction], Iterable[Row]]:
    if ids_from is None:
        return lambda prediction: coco_rows(prediction, str(prediction.path), classes)
    known: dict[Path, tuple[CocoId, list[CocoId | None]]] = {}
    for split in read_dataset(ids_from, format=format, keep_unreadable=True).splits.values():
        category_ids = category_ids_of(split, classes)
        known |= {record.path.resolve(): (record.image_id, category_ids) for record in split}
    if strangers := [file for file in images if file.resolve() not in known]:
        raise FastdetError(f"{strangers[0]} has no COCO id, because it is not an image of {ids_from}")
    return lambda prediction: coco_rows(prediction, *known[Path(str(prediction.path)).resolve()])
