"""The files of a run."""

import csv
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, fields, replace
from pathlib import Path
from typing import Any

from fastdet.errors import FastdetError
from fastdet.files import atomic_write, remove_partial_writes
from fastdet.models.model_file import MODEL_FILE_NAME, read_notes
from fastdet.models.tensor_files import TensorFile, read_tensors
from fastdet.training.history import Epoch
from fastdet.training.settings import Settings

# A resumed run always takes the first kind from the new call, and the second kind if they are given.
_OF_THIS_CALL = ("resume", "overwrite", "progress")
_CHANGEABLE = ("epochs", "minutes", "validate_every", "learning_rate", "clip_norm", "device", "precision", "workers")


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.settings = self.path / "settings.json"
        self.model = self.path / MODEL_FILE_NAME
        self.state = self.path / "state.safetensors"
        self.log = self.path / "log.csv"
        self.curves = self.path / "curves.png"

    def _files(self) -> list[Path]:
        # In the order of deletion: a state must never outlive the model and settings that go with it.
        return [path for path in (self.state, self.model, self.log, self.curves, self.settings) if path.exists()]

    def settings_for(self, asked: Settings) -> Settings:
        """The settings to train with: `asked`, or when resuming, the saved ones. Refuses to harm an existing run."""
        if asked.overwrite or not self._files():
            return asked
        if not asked.resume:
            raise FastdetError(
                f"{self.path} already holds a run. Go on with it (--resume), replace it (--overwrite), or choose "
                "another folder."
            )
        saved = self._saved_settings()
        changes = {name: value for name, value in asked.given().items() if value != getattr(saved, name)}
        if fixed := [name for name in changes if name not in _OF_THIS_CALL + _CHANGEABLE]:
            differences = ", ".join(f"{name}={getattr(saved, name)} (not {changes[name]})" for name in fixed)
            raise FastdetError(f"Cannot resume with other settings: the run has {differences}")
        if "epochs" in changes or "minutes" in changes:
            changes |= {"epochs": asked.epochs, "minutes": asked.minutes}
        return replace(saved, **(changes | {name: getattr(asked, name) for name in _OF_THIS_CALL}))

    def _saved_settings(self) -> Settings:
        try:
            return Settings(**json.loads(self.settings.read_bytes())["settings"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FastdetError(f"Cannot resume: {self.settings} is missing or damaged ({error})") from error

    def device_for(self, asked: Settings) -> str:
        """The device that `settings_for` will name. A team needs it to meet, before it can agree on anything."""
        if asked.resume and "device" not in asked.given():
            with suppress(FastdetError):
                return self._saved_settings().device
        return asked.device

    def prepare(self, settings: Settings, data: str | os.PathLike[str]) -> None:
        """Clear the folder if so asked, and record the settings. Files that are not a run's stay."""
        try:
            for path in self._files() if settings.overwrite else []:
                path.unlink()
        except OSError as error:
            raise FastdetError(f"Cannot write to {self.path}: {error.strerror}") from error
        remove_partial_writes(self.path)
        record = {"data": os.path.abspath(data), "settings": asdict(settings)}
        with atomic_write(self.settings) as temporary:
            temporary.write_text(json.dumps(record, indent=2) + "\n")

    def read_state(self) -> TensorFile | None:
        return read_tensors(self.state) if self.state.exists() else None

    def best_scores(self) -> dict[str, Any] | None:
        """The epoch and scores of the saved model, which may be newer than the saved state."""
        notes = read_notes(self.model) if self.model.exists() else {}
        return notes if "ap" in notes else None

    def write_log(self, history: Sequence[Epoch]) -> None:
        with atomic_write(self.log) as temporary, temporary.open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(column.name for column in fields(Epoch))
            writer.writerows(["" if value is None else f"{value:.6g}" for value in astuple(row)] for row in history)
