"""Errors that the user can mend."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_command_line = ContextVar("is_command_line", default=False)


class FastdetError(Exception):
    """A problem with the user's files or settings. Its message names the cause and needs no traceback."""


def option_name(keyword: str) -> str:
    """An option as the user spelt it: `--input-size` on the command line, `input_size` in Python."""
    return "--" + keyword.replace("_", "-") if _is_command_line.get() else keyword


def option_with_value(keyword: str, value: object) -> str:
    if not _is_command_line.get():
        return f"{keyword}={value}"
    if value is None:
        return f"no {option_name(keyword)}"
    return (
        option_name(keyword if value else f"no_{keyword}")
        if isinstance(value, bool)
        else f"{option_name(keyword)} {value}"
    )


@contextmanager
def naming_options_as_flags() -> Iterator[None]:
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)
