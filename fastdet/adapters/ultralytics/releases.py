"""Which releases of Ultralytics can be accelerated: recent ones that pass a trial."""

from collections.abc import Iterator
from contextlib import contextmanager

import ultralytics
from ultralytics.utils.checks import parse_version

from fastdet import use_backend
from fastdet.adapters import checks

OLDEST = "8.3.200"


def require_recent() -> None:
    if parse_version(ultralytics.__version__) < parse_version(OLDEST):
        raise checks.UnsupportedModelError(
            f"fastdet needs ultralytics {OLDEST} or newer, not {ultralytics.__version__}"
        )


@contextmanager
def trial(part: str) -> Iterator[None]:
    """A release whose interfaces have moved fails in here, and is refused like one that gives other results."""
    try:
        # The user may have forced a backend that has no CPU kernels.
        with checks.trial(), use_backend("reference"):
            yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise checks.UnsupportedModelError(
            f"fastdet does not know how ultralytics {ultralytics.__version__} calls this model's {part}: {error}"
        ) from error
