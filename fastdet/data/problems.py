"""What is wrong with a data set, file by file."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastdet.errors import FastdetError

MAX_LISTED_PROBLEMS = 50


def printable(text: str) -> str:
    """Text from users' files, with control codes spelled out so that they do not reach a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def excerpt(text: str) -> str:
    """A value quoted for a message, and cut if it is long."""
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


@dataclass(frozen=True)
class Problem:
    """One finding. A fatal one stops training; any other says what was skipped or mended."""

    file: str
    cause: str
    line: int | None = None
    fatal: bool = False

    def __str__(self) -> str:
        text = f"{self.file}: {self.cause}" if self.line is None else f"{self.file}:{self.line}: {self.cause}"
        return printable(text)


class MissingImage(Problem):
    """A label file lists an image that is not there."""


class DatasetError(FastdetError):
    """Images or annotations cannot be used as they are. `problems` holds every reason, the message the first few."""

    problems: tuple[Problem, ...] = ()

    @classmethod
    def listing(cls, problems: Sequence[Problem]) -> "DatasetError":
        lines = [str(problem) for problem in problems[:MAX_LISTED_PROBLEMS]]
        if len(problems) > 1:
            lines.insert(0, f"the data set has {len(problems):,} errors:")
        if len(problems) > MAX_LISTED_PROBLEMS:
            lines.append(f"and {len(problems) - MAX_LISTED_PROBLEMS:,} more, which `fastdet check` lists")
        error = cls("\n  ".join(lines))
        error.problems = tuple(problems)
        return error

    @classmethod
    def in_file(cls, file: str, cause: str, line: int | None = None) -> "DatasetError":
        return cls.listing([Problem(file, cause, line, fatal=True)])
