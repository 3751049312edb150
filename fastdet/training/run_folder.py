"""The files of a run."""

import csv
import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, fields, replace
from pathlib import Path
from typing import Any

from fastdet.errors import FastdetError, option_with_value
from fastdet.files import atomic_write, remove_partial_writes
from fastdet.models.model_file import MODEL_FILE_NAME, read_notes
from fastdet.models.tensor_files import TensorFile, read_tensors
from fastdet.training.history import Epoch
from fastdet.training.settings import Settings

# A resumed run always takes the first kind from the new call, and the second kind if they are given.
_OF_THIS_CALL = ("resume", "overwrite", "progress")
_CHANGEABLE = (
    "format",
    "epochs",
    "minutes",
    "validate_every",
    "patience",
    "tensorboard",
    "learning_rate",
    "clip_norm",
    "device",
    "precision",
    "workers",
)


class RunFolder:
    """The folder `path`, for training on the data set at `data`."""

    def __init__(self, path: str | os.PathLike[str], data: str | os.PathLike[str]) -> None:
        self.path, self._data = Path(path), os.path.abspath(os.path.expanduser(data))
        self.settings = self.path / "settings.json"
        self.model = self.path / MODEL_FILE_NAME
        self.state = self.path / "state.safetensors"
        self.log = self.path / "log.csv"
        self.curves = self.path / "curves.png"
        self.tensorboard = self.path / "tensorboard"

    def files(self) -> list[Path]:
        """Those of a run's files that exist."""
        return [path for path in (self.state, self.model, self.log, self.curves, self.settings) if path.exists()]

    def settings_for(self, asked: Settings, given: Collection[str]) -> Settings:
        """The settings to train with: `asked`, or when resuming, the saved ones. Refuses to harm an existing run.

        `given` names those that the user set, be it to their defaults.
        """
        if not (files := self.files()):
            return asked
        if not self._is_a_run():
            raise FastdetError(
                f"{'Cannot resume: ' if asked.resume else ''}{self.path} holds no fastdet run, and training would "
                f"replace its {', '.join(file.name for file in files)}. Choose another folder, or move them away."
            )
        if asked.overwrite:
            return asked
        if not asked.resume:
            raise FastdetError(
                f"{self.path} already holds a run. Go on with it (--resume), replace it (--overwrite), or choose "
                "another folder."
            )
        saved = self._saved_settings()
        changes = {
            name: value for name, value in asdict(asked).items() if name in given and value != getattr(saved, name)
        }
        if fixed := [name for name in changes if name not in _OF_THIS_CALL + _CHANGEABLE]:
            differences = "; ".join(
                f"{option_with_value(name, getattr(saved, name))}, not {option_with_value(name, changes[name])}"
                for name in fixed
            )
            raise FastdetError(f"Cannot resume with other settings: the run has {differences}")
        if "epochs" in changes or "minutes" in changes:
            changes |= {"epochs": asked.epochs, "minutes": asked.minutes}
        return replace(saved, **(changes | {name: getattr(asked, name) for name in _OF_THIS_CALL}))

    def _is_a_run(self) -> bool:
        """Other programs use the same file names. A model of ours may have been copied in among theirs."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self.settings.read_bytes())
            if "data" in record and set(record["settings"]) >= set(_OF_THIS_CALL):
                return True
        with suppress(FastdetError):
            file = self.model if self.files() == [self.model] else self.state
            return read_tensors(file, header_only=True).description is not None
        return False

    def _saved_settings(self) -> Settings:
        try:
            return Settings(**json.loads(self.settings.read_bytes())["settings"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FastdetError(f"Cannot resume: {self.settings} is missing or damaged ({error})") from error

    def device_for(self, asked: Settings, given: Collection[str]) -> str:
        """The device that `settings_for` will name. A group needs it to meet, before it can agree on anything."""
        if asked.resume and "device" not in given:
            with suppress(FastdetError):
                return self._saved_settings().device
        return asked.device

    def take_over(self, settings: Settings) -> None:
        """Record the settings, and clear an earlier run away if so asked.

        Its model stays until a new one replaces it: it may be the only copy of the weights that this run starts from.
        """
        try:
            # The state first, as it must never outlive the settings that go with it.
            for path in (self.state, self.log, self.curves) if settings.overwrite else ():
                path.unlink(missing_ok=True)
        except OSError as error:
            raise FastdetError(f"Cannot write to {self.path}: {error.strerror}") from error
        remove_partial_writes(self.path)
        record = {"data": self._data, "settings": asdict(settings)}
        with atomic_write(self.settings) as temporary:
            temporary.write_text(json.dumps(record, indent=2) + "\n")

    def read_state(self) -> TensorFile | None:
        """The state to resume from, or None if the run ended before it first saved one, after its first epoch."""
        if self.state.exists():
            state = read_tensors(self.state)
            if "position" not in (state.description or {}):
                raise FastdetError(f"{self.state} is not a training state")
            return state
        logged_epochs = len(self.log.read_bytes().splitlines()) - 1 if self.log.exists() else 0
        if logged_epochs > 1 or (self.model.exists() and read_notes(self.model).get("epoch") != 1):
            raise FastdetError(
                f"Cannot resume: {self.state} is missing. To go on from the model, give --weights {self.path} and a "
                "new --out; to start again, --overwrite."
            )
        return None

    def best_scores(self) -> dict[str, Any] | None:
        """The epoch and scores of the saved model, which may be newer than the saved state."""
        notes = read_notes(self.model) if self.model.exists() else {}
        return notes if "ap" in notes else None

    def write_log(self, history: Sequence[Epoch]) -> None:
        with atomic_write(self.log) as temporary, temporary.open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(column.name for column in fields(Epoch))
            writer.writerows(["" if value is None else f"{value:.6g}" for value in astuple(row)] for row in history)
