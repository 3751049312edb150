"""What fastdet itself writes. People keep it inside their data folders, where its pictures must not pass for data."""

import os
from collections.abc import Collection
from pathlib import Path

RUN_SETTINGS, RUN_LOG, RUN_CURVES = "settings.json", "log.csv", "curves.png"
RUN_STATE = "state.safetensors"
PREDICTIONS_MARK = ".fastdet-predictions"


def run_files_among(names: Collection[str]) -> tuple[str, ...]:
    """The names that a reader would take up, if the files of a folder show that it holds a run."""
    is_run = RUN_SETTINGS in names and (RUN_STATE in names or RUN_LOG in names)
    return (RUN_SETTINGS, RUN_CURVES) if is_run else ()


def mark_as_predictions(folder: Path) -> None:
    """Only a folder with nothing visible in it is marked: any other may hold data too."""
    if all(name.startswith(".") for name in os.listdir(folder)):
        (folder / PREDICTIONS_MARK).write_text("fastdet skips this folder when it searches the one above for images.\n")


def holds_predictions(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, PREDICTIONS_MARK))
