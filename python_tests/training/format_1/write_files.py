"""Wrote `run` and `expected.json` beside it. Run it with fastdet 0.1.1, in an empty folder."""

import json
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

import fastdet
from fastdet.training.learner import Learner
from python_tests.training.small import small_settings, write_squares

STOPPED_AT_STEP = 112


def odd_images(data):
    """A picture as 12-bit grey, and with a fourth band: format 1 has other rules for both than later ones."""
    pixels = np.asarray(Image.open(data / "val/1.png"))
    Image.fromarray(pixels[..., 1].astype(np.uint16) * 16).save(data.parent / "deep.png")
    Image.fromarray(np.dstack([pixels, np.full((64, 64), 90, np.uint8)])).save(data.parent / "bands.tif")
    return [data.parent / "deep.png", data.parent / "bands.tif"]


def results(run, data):
    predictions = fastdet.load(run, min_score=0, max_detections=3, precision="float32")(
        [data / "val", *odd_images(data)]
    )
    return {
        "scores": [own.scores.tolist() for own in predictions],
        "boxes": [own.boxes.tolist() for own in predictions],
        "ap": fastdet.evaluate(run, data, precision="float32").ap,
    }


if __name__ == "__main__":
    data, step = write_squares(Path("squares")), Learner.step
    settings = small_settings(Path()) | {"epochs": 40, "learning_rate": 0.01, "precision": "float32"}
    unbroken = fastdet.train(data, "unbroken", **settings)

    def step_and_stop(self, batch, number, learning_rate):
        if number + 1 == STOPPED_AT_STEP:
            signal.raise_signal(signal.SIGINT)
        return step(self, batch, number, learning_rate)

    Learner.step = step_and_stop
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        fastdet.train(data, "run", **settings)
    Path("run/curves.png").unlink()
    record = json.loads(Path("run/settings.json").read_text()) | {"data": "/squares"}
    Path("run/settings.json").write_text(json.dumps(record, indent=2) + "\n")
    losses = [row.train_loss for row in unbroken.history]
    Path("expected.json").write_text(json.dumps({"results": results("run", data), "unbroken_losses": losses}) + "\n")
