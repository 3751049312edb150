"""Keeping a run to its time, and its bookkeeping to a small share of that time."""

import math
import time
from collections.abc import Callable


class PeriodicTask:
    """An action that is due when it has been idle long enough to take no more than `share` of the time."""

    def __init__(self, action: Callable[[], None], share: float, expected_seconds: float = 0.0) -> None:
        self._action, self._share = action, share
        self.seconds = expected_seconds
        self._done_at = time.monotonic() if expected_seconds else -math.inf

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._done_at

    def run(self) -> None:
        started = time.monotonic()
        self._action()
        self._done_at = time.monotonic()
        self.seconds = self._done_at - started

    def run_if_due(self) -> None:
        if self.idle_seconds * self._share >= self.seconds:
            self.run()


def timed_progress(progress: float, spent: float, left: float) -> float:
    """The schedule's progress after `spent` more seconds, when `left` seconds of training remain after those.

    What remains of the schedule is spread over what remains of the time. So it ends at 1 on time and never goes
    back, however the estimate of `left` changes.
    """
    return 1.0 if left <= 0 else progress + (1 - progress) * spent / (spent + left)
