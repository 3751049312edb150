"""The model file: safetensors, with all that is needed to rebuild the model in its header."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastdet.errors import FastdetError
from fastdet.models.detector import Detector, Normalization
from fastdet.models.foreign import import_ssd
from fastdet.models.ssd import SSD300
from fastdet.models.tensor_files import TensorFile, read_tensors, write_tensors
from fastdet.models.yolo import YOLOv1

MODEL_FILE_NAME = "model.safetensors"
ARCHITECTURES: dict[str, type[Detector]] = {model.architecture: model for model in (SSD300, YOLOv1)}


class NotADetectorError(FastdetError):
    """The file holds tensors, but no whole detector. It may be a backbone."""


def save_model(model: Detector, path: str | os.PathLike[str], notes: Mapping[str, Any] | None = None) -> None:
    """Write `model` atomically. `notes` are JSON values to keep with it, such as its scores."""
    write_tensors(Path(path), model.state_dict(), {**describe(model), "notes": dict(notes or {})})


def load_model(path: str | os.PathLike[str]) -> Detector:
    """The detector in a run folder, a model file or another project's SSD300 checkpoint; on the CPU, in eval mode."""
    path = Path(path)
    if path.is_dir():
        if not (path / MODEL_FILE_NAME).exists():
            raise FastdetError(f"{path} holds no {MODEL_FILE_NAME}: it is not a run, or its first epoch never ended")
        path /= MODEL_FILE_NAME
    return restore(read_tensors(path), path).eval()


def describe(model: Detector) -> dict[str, Any]:
    return {
        "architecture": model.architecture,
        "config": model.config(),
        "classes": model.classes,
        "preprocessing": {"size": model.input_size, "resize": "stretch", "color": "rgb"}
        | model.normalization._asdict(),
    }


def restore(file: TensorFile, path: Path) -> Detector:
    """The model that was read from `path`."""
    tensors, description = file
    try:
        if description is None:
            model: Detector | None = import_ssd(tensors)
        elif "architecture" not in description:
            raise FastdetError(f"{path} is a state to resume from, not a model; use {path.with_name(MODEL_FILE_NAME)}")
        else:
            preprocessing = description["preprocessing"]
            normalization = Normalization(preprocessing["mean"], preprocessing["std"])
            architecture = ARCHITECTURES[description["architecture"]]
            model = architecture.from_config(description["config"], description["classes"], normalization)
            model.load_state_dict(tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        detail = " ".join(str(error).split())[:300]
        raise FastdetError(f"{path} is not a whole SSD300 or YOLOv1 ({type(error).__name__}: {detail})") from error
    if model is None:
        raise NotADetectorError(
            f"{path} is not a fastdet, ssd.pytorch or torchvision detector. If it is a backbone, train from it with "
            "--weights."
        )
    return model
