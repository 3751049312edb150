"""Loading of the compiled libraries, whose kernels are the operators in `torch.ops.fastdet_native`."""

from importlib import import_module
from pathlib import Path

import torch

from fastdet.errors import FastdetError

NAMESPACE = "fastdet_native"
PACKAGE = Path(__file__).parent.parent


class BackendUnavailableError(FastdetError, RuntimeError):
    """A backend cannot run here. The message gives the cause and the cure."""


def load_library(name: str, compiler: str) -> None:
    path = PACKAGE / f"libfastdet_{name}.so"
    if not path.exists():
        raise BackendUnavailableError(
            f"its kernels are not built in {PACKAGE}. Install {compiler}, then reinstall fastdet; to import it from a "
            "checkout's own folder, install with `pip install -e .`"
        )
    try:
        torch.ops.load_library(str(path))  # type: ignore[no-untyped-call]
    except OSError as error:
        raise BackendUnavailableError(
            f"{path} does not load ({error.__cause__ or error}). Reinstall fastdet"
        ) from error


def build_facts() -> dict[str, str]:
    """The compiler that built the CPU kernels and the instruction sets that they use; empty if they are not built."""
    try:
        facts: dict[str, str] = import_module("fastdet._native").build_facts()
    except ImportError:
        return {}
    return facts
