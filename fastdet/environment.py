"""What this installation can do on this machine, as `fastdet info` shows it."""

import platform
from importlib import metadata
from typing import Any

import cv2
import torch

from fastdet import __version__, hardware
from fastdet.backends import backend_problems
from fastdet.backends.native import build_facts


def describe_environment() -> dict[str, Any]:
    """Versions, the machine, how the kernels were built, and for each backend None or why it is missing."""
    versions = {"fastdet": __version__, "python": platform.python_version(), "torch": torch.__version__}
    versions |= {"opencv": cv2.__version__, **{name: _version(name) for name in ("timm", "triton", "onnx")}}
    device = hardware.choose_device()
    machine = {
        "system": f"{platform.system()} {platform.machine()}",
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "device": str(device),
        "precision": str(hardware.choose_dtype(device)).removeprefix("torch."),
    }
    return {"versions": versions, "machine": machine, "kernels": build_facts(), "backends": backend_problems()}


def format_environment(facts: dict[str, Any]) -> str:
    backends = {name: f"missing: {problem}" if problem else "available" for name, problem in facts["backends"].items()}
    lines = []
    for title, section in (facts | {"backends": backends}).items():
        if section:
            lines.append(title.capitalize())
        for name, value in section.items():
            text = ", ".join(value) or "none" if isinstance(value, list) else value
            lines.append(f"  {name.replace('_', ' '):<17} {text}")
    return "\n".join(lines)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
