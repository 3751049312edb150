"""Training for both detectors. Importing this package loads no torch."""

import os
import time
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from fastdet.errors import FastdetError
from fastdet.training.history import Epoch, TrainingResult
from fastdet.training.settings import Settings

__all__ = ["Epoch", "Settings", "TrainingResult", "train"]


def train(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    on_epoch: Callable[[Epoch], object] | None = None,
    **settings: Any,
) -> TrainingResult:
    """Train a detector on the data set at `data`, and keep the run in the folder `out`.

    `settings` are the fields of `Settings`; `augmentation` may also be an `Augmentation` or a function, as for
    `fastdet.data.DetectionDataset`. `on_epoch` is called with each row of the log, in the first process. Ctrl-C saves
    the state and raises `KeyboardInterrupt`; SIGTERM does too, but raises `SystemExit`.

    Example::

        result = fastdet.train("VOCdevkit", "runs/voc", minutes=10)
        predictor = fastdet.load(result.model_path)
    """
    started = time.monotonic()  # before torch loads, because `minutes` covers that too
    unknown = settings.keys() - {setting.name for setting in fields(Settings)}
    if unknown:
        raise FastdetError(f"Unknown training settings: {', '.join(sorted(unknown))}")
    is_custom = not isinstance(augmentation := settings.get("augmentation"), str | None)
    if is_custom:
        settings["augmentation"] = "custom"
    checked = Settings(**settings)
    from fastdet.training.hooks import Hooks
    from fastdet.training.setup import run_training

    given = {name for name, value in settings.items() if value is not None}
    return run_training(data, out, checked, given, Hooks(augmentation if is_custom else None, on_epoch), started)
