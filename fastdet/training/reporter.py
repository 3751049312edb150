"""A run's progress bar and messages, on standard error."""

import sys
from typing import Never

from tqdm import tqdm

from fastdet.training.history import Epoch


class Reporter:
    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._bar: tqdm[Never] | None = None

    def say(self, message: str) -> None:
        if self._is_on:
            tqdm.write(message, file=sys.stderr)

    def show_progress(self, progress: float, epoch: int) -> None:
        if self._bar is None:
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
            hidden = None if self._is_on else True  # None hides it where there is no terminal
            self._bar = tqdm(total=1.0, initial=progress, bar_format=layout, disable=hidden, leave=False, smoothing=0)
        self._bar.set_description_str(f"Epoch {epoch}", refresh=False)
        self._bar.update(max(0.0, min(progress, 0.9999) - self._bar.n))

    def show_epoch(self, row: Epoch, is_best: bool) -> None:
        line = f"Epoch {row.epoch:>3}  {row.images_per_second:6.1f} images/s  loss {row.train_loss:.3f}"
        if row.ap is not None:
            line += f"  validation: loss {row.val_loss:.3f}  COCO AP {row.ap:.3f}  AP50 {row.ap50:.3f}"
        self.say(line + ("  (best)" if is_best else ""))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
