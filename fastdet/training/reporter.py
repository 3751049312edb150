"""A run's progress bar and messages, on standard error."""

import sys
from contextlib import suppress
from typing import Never

from tqdm import tqdm

from fastdet.training.history import Epoch, epoch_name


class Reporter:
    def __init__(self, is_on: bool, is_main: bool = True) -> None:
        self._is_on, self._is_main = is_on and is_main, is_main
        self._bar: tqdm[Never] | None = None

    def say(self, message: str) -> None:
        if self._is_on:
            _write(message)

    def warn(self, message: str) -> None:
        """For what the user must hear of, even with progress turned off."""
        if self._is_main:
            _write(f"Warning: {message}")

    def show_progress(self, progress: float, epoch: int) -> None:
        if self._bar is None:
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
            hidden = None if self._is_on else True  # None hides it where there is no terminal
            self._bar = tqdm(total=1.0, initial=progress, bar_format=layout, disable=hidden, leave=False, smoothing=0)
        self._bar.set_description_str(f"Epoch {epoch}", refresh=False)
        self._bar.update(max(0.0, min(progress, 0.9999) - self._bar.n))

    def show_epoch(self, row: Epoch, share: float, is_best: bool) -> None:
        """`share` is the part of the epoch's steps that were taken."""
        line = (
            f"Epoch {epoch_name(row.epoch, share):>3}  {row.images_per_second:6.1f} images/s  loss {row.train_loss:.3f}"
        )
        if row.ap is not None:
            line += f"  validation: loss {row.val_loss:.3f}  COCO AP {row.ap:.3f}  AP50 {row.ap50:.3f}"
        self.say(line + ("  (best)" if is_best else ""))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _write(line: str) -> None:
    with suppress(OSError):  # a terminal that has closed must not keep the run from being saved
        tqdm.write(line, file=sys.stderr)
