"""The CUDA backend's own kernel source, compiled for the host and offered as the backend "emulated"."""

import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

import fastdet.ops  # noqa: F401 (defines the schemas)
from fastdet.backends import selection

HERE = Path(__file__).parent
CSRC = HERE.parent.parent / "csrc"
NAMESPACE = "fastdet_emulated"


def build(folder):
    sources = [*HERE.glob("*.h"), *HERE.glob("*.cpp"), *CSRC.glob("*.h"), *CSRC.glob("cuda/*.cuh")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    library, torch_folder = folder / f"{digest[:16]}.so", Path(torch.__file__).parent
    with FileLock(folder / "lock"):
        if not library.exists():
            flags = "-std=c++20 -O1 -shared -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing"
            command = [os.environ.get("CXX", "c++"), *flags.split(), "-DTORCH_TARGET_VERSION=0x020a000000000000"]
            command += [f"-I{CSRC}", "-isystem", torch_folder / "include", HERE / "emulated.cpp"]
            subprocess.run([*command, f"-L{torch_folder / 'lib'}", "-ltorch_cpu", "-o", library], check=True)
    return library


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
