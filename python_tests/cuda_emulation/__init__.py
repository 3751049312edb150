"""The CUDA backend's own kernel source, compiled for the host and offered as the backend "emulated"."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

import fastdet.ops  # noqa: F401 (defines the schemas)
from fastdet.backends import selection

ROOT = Path(__file__).parents[2]
NAMESPACE = "fastdet_emulated"


def build(folder):
    """Only the families that have changed since the last run are compiled."""
    settings = {
        "CMAKE_CXX_FLAGS_RELEASE": "-O1",
        "Python_EXECUTABLE": sys.executable,
        "FASTDET_BACKENDS": "emulated",
        "FASTDET_PACKAGE": folder,
    }
    options = [f"-D{key}={value}" for key, value in settings.items()]
    # Tests also run from environments that have not been activated.
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with FileLock(folder / "lock"):
        for arguments in (["-G", "Ninja", "-S", ROOT, "-B", folder, *options], ["--build", folder]):
            subprocess.run(["cmake", *arguments], env=environment, check=True)
    return folder / "libfastdet_emulated.so"


@cache
def load(folder):
    schemas = torch.library.Library(NAMESPACE, "DEF")
    for name in list(torch.ops.fastdet):
        schemas.define(str(getattr(torch.ops.fastdet, name).default._schema).removeprefix("fastdet::"))
        schemas.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.ops.load_library(str(build(folder)))
    return schemas


def install_emulated_backend(config, monkeypatch):
    load(config.cache.mkdir("cuda_emulation"))
    backend = selection.Backend(lambda _, name: getattr(getattr(torch.ops, NAMESPACE), name).default, ("cpu",))
    monkeypatch.setitem(selection.LOADERS, "emulated", lambda: backend)
