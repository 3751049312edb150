"""Stopping a run on Ctrl-C or a scheduler's signal, once the step in hand can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# torchrun, SLURM and Docker send SIGTERM, and a terminal that closes sends SIGHUP.
TERMINATION_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))


@dataclass
class StopRequest:
    signal: int = 0  # none yet


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Note these signals instead of dying of them, unless the program ignores or handles them itself.

    A second Ctrl-C stops at once. A second SIGTERM does not, as a scheduler and torchrun may each send one.
    """
    request = StopRequest()
    defaults = {signal.SIGINT: signal.default_int_handler} | dict.fromkeys(TERMINATION_SIGNALS, signal.SIG_DFL)
    is_main_thread = threading.current_thread() is threading.main_thread()
    deferred = {
        number: usual for number, usual in defaults.items() if is_main_thread and signal.getsignal(number) is usual
    }

    def defer(number: int, _frame: object) -> None:
        request.signal = number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    for number in deferred:
        signal.signal(number, defer)
    try:
        yield request
    finally:
        for number, usual in deferred.items():
            signal.signal(number, usual)


def exit_for(number: int) -> BaseException:
    """What to raise for a deferred signal: the shell's exit code for it, after Python's usual clean-up."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
