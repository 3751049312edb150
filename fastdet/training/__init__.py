"""Training for both detectors. Importing this package loads no torch."""

import os
import time
from dataclasses import fields
from typing import Any

from fastdet.errors import FastdetError
from fastdet.training.history import TrainingResult
from fastdet.training.settings import Settings

__all__ = ["Settings", "TrainingResult", "train"]


def train(data: str | os.PathLike[str], out: str | os.PathLike[str], **settings: Any) -> TrainingResult:
    """Train a detector on the data set at `data`, and keep the run in the folder `out`.

    `settings` are the fields of `Settings`. Ctrl-C saves the state and raises `KeyboardInterrupt`; SIGTERM does too,
    but raises `SystemExit`.

    Example:
        result = fastdet.train("VOCdevkit", "runs/voc", backbone="resnet18.a1_in1k", minutes=10)
        predictor = fastdet.load(result.model_path)
    """
    started = time.monotonic()  # before torch loads, because `minutes` covers that too
    unknown = settings.keys() - {setting.name for setting in fields(Settings)}
    if unknown:
        raise FastdetError(f"Unknown training settings: {', '.join(sorted(unknown))}")
    checked = Settings(**settings)
    from fastdet.training.setup import run_training

    given = {name for name, value in settings.items() if value is not None}
    return run_training(data, out, checked, given, started)
