"""The whole job in a minute, offline: generate data, train, score, draw, and time the kernels."""

import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from fastdet.demo.shapes import IMAGE_SIDE, write_shapes
from fastdet.demo.speed import Timing, format_timings, time_kernels
from fastdet.drawing import draw_boxes, save_picture, tile
from fastdet.errors import FastdetError
from fastdet.evaluation import Scores, evaluate, format_scores
from fastdet.prediction import load
from fastdet.training import Settings, train

_SPLIT_SIZES = {"train": 1000, "val": 50, "test": 100}
_SETTINGS: dict[str, Any] = {
    "model": "yolov1",
    "backbone": "tiny",
    "pretrained": False,
    "input_size": IMAGE_SIDE,
    "boxes_per_cell": 1,  # all the shapes have square boxes, so a second box would only split the confidence
    "augmentation": "none",  # the data is plentiful
}
_PICTURED_IMAGES = 12
_MINUTES = 0.5  # a time, not epochs, so that a slow machine ends as soon as a fast one


@dataclass(frozen=True)
class Demo:
    """What the demo made. `str(demo)` is its summary."""

    run: Path
    picture: Path
    scores: Scores
    timings: list[Timing]

    def __str__(self) -> str:
        return (
            f"Scores on test images that training never saw\n\n{format_scores(self.scores)}\n\n"
            f"{format_timings(self.timings)}\n\nThe model is in {self.run}\nIts detections are drawn in {self.picture}"
        )


def run_demo(out: str | os.PathLike[str] | None = None, **settings: Any) -> Demo:
    """Trains a tiny YOLOv1 from scratch on generated shapes. `settings` are those of `fastdet.train`."""
    if settings.get("epochs") is None and settings.get("minutes") is None:
        settings["minutes"] = _MINUTES
    Settings(**settings)  # refuses bad ones before any file is made
    folder = _first_free_folder() if out is None else Path(out)
    data, run, picture = folder / "data", folder / "run", folder / "detections.png"
    for path in (data, run, picture):
        if os.path.lexists(path):
            raise FastdetError(f"{path} already exists; give the demo a new folder with --out")

    write_shapes(data, _SPLIT_SIZES)
    train(data, run, **(_SETTINGS | settings))
    scores = evaluate(run, data, "test")

    predictor = load(run)
    results = predictor.stream_with_frames(sorted((data / "test").glob("*.jpg"))[:_PICTURED_IMAGES])
    drawn = [draw_boxes(frame.read(), own.boxes, own.labels, predictor.classes, own.scores) for frame, own in results]
    save_picture(tile(drawn), picture)
    return Demo(run, picture, scores, time_kernels(predictor.device))


def _first_free_folder() -> Path:
    folders = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
    return next(folder for folder in folders if not os.path.lexists(folder))
