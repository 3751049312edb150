"""Predicting on files into a folder of pictures and JSON."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from fastdet.data import read_dataset
from fastdet.data.images.decoding import Pixels
from fastdet.drawing import draw_boxes, save_picture
from fastdet.errors import FastdetError
from fastdet.prediction.pipeline import ahead, thread_count, thread_pool
from fastdet.prediction.plan import COCO_FILE, DETECTIONS_FILE, check_outputs, plan_pictures
from fastdet.prediction.prediction import Prediction
from fastdet.prediction.predictor import Predictor
from fastdet.prediction.results import CocoId, Row, category_ids_of, coco_rows, detection_rows, json_list
from fastdet.prediction.sources import Frame
from fastdet.prediction.video import is_video, video_facts, write_video

AnyPath = str | os.PathLike[str]
Results = Iterator[tuple[Frame, Prediction]]


@dataclass
class PredictionReport:
    """What `predict_files` did."""

    detections_path: Path
    images: int = 0
    frames: dict[Path, int] = field(default_factory=dict)  # of each video, animation and TIFF stack
    detections: int = 0
    best_score: float = 0.0  # the highest of all, also if it is below `min_score`
    capped: dict[Path, int] = field(default_factory=dict)  # files that reached `max_detections`, and in how many frames
    failures: list[FastdetError] = field(default_factory=list)  # one per file that could not be read

    def count(self, prediction: Prediction) -> None:
        if prediction.frame is None or prediction.path is None:
            self.images += 1
        else:
            self.frames[prediction.path] = prediction.frame + 1
        self.best_score = max(self.best_score, prediction.best_score)
        self.detections += len(prediction.names)
        if prediction.capped and prediction.path:
            self.capped[prediction.path] = self.capped.get(prediction.path, 0) + 1


def predict_files(
    predictor: Predictor,
    paths: AnyPath | Iterable[AnyPath],
    out: AnyPath,
    *,
    pictures: bool = True,
    coco: bool = False,
    ids_from: AnyPath | None = None,
    format: str | None = None,
    overwrite: bool = False,
) -> PredictionReport:
    """Writes `detections.json` and a picture or video with boxes for each image or video in `paths` into `out`.

    An unreadable file is listed in the report, and the rest are done. Inputs are never written over, and other files
    only with `overwrite`. `coco` adds `coco_results.json`, with file and class names for ids; `ids_from` adds it with
    the ids of that data set, which is read in `format` if it has several.
    """
    out = Path(out)
    plan = plan_pictures(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths), out)
    images = [file for file in plan if not is_video(file)]
    videos = {file: video_facts(file) for file in plan if is_video(file)}
    writers: dict[Path, Callable[[Prediction], Iterable[Row]]] = {out / DETECTIONS_FILE: detection_rows}
    if coco or ids_from is not None:
        if sequences := [file for file, pictures_of_it in plan.items() if file in videos or len(pictures_of_it) > 1]:
            raise FastdetError(f"COCO results are for images, but {sequences[0]} is a video or has several pages")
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
        total = sum(len(plan[file]) for file in images) + sum(video.frames for video in videos.values())
        bar = stack.enter_context(tqdm(desc="Predicting", total=total, unit=" images", leave=False, disable=None))

        def results(files: list[Path]) -> Results:
            for frame, prediction in predictor.stream_with_frames(files, report.failures.append):
                for add, rows in lists:
                    add(rows(prediction))
                report.count(prediction)
                bar.update()
                yield frame, prediction

        if pictures:
            _save_pictures(results(images), plan, predictor.classes)
            for file, video in videos.items():
                write_video(
                    (_draw(*result, predictor.classes) for result in results([file])), plan[file][0], video.rate
                )
        else:
            deque(results([*images, *videos]), maxlen=0)
    return report


def _draw(frame: Frame, prediction: Prediction, classes: list[str]) -> Pixels:
    return draw_boxes(frame.read(), prediction.boxes, prediction.labels, classes, prediction.scores)


def _save_pictures(results: Results, plan: dict[Path, list[Path]], classes: list[str]) -> None:
    """Each thread decodes its image again: holding whole photos for a GPU's batches would take gigabytes."""

    def save(frame: Frame, prediction: Prediction) -> None:
        assert frame.path is not None
        save_picture(_draw(frame, prediction, classes), plan[frame.path][frame.number or 0])

    with thread_pool() as pool:
        for saved in ahead((pool.submit(save, *result) for result in results), 8 * thread_count()):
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
