"""The model file: safetensors, with all that is needed to rebuild the model in its header."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fastdet.errors import FastdetError
from fastdet.models.detector import Detector, Normalization, unwrap
from fastdet.models.foreign import import_ssd
from fastdet.models.ssd import SSD300
from fastdet.models.tensor_files import TensorFile, brief, read_tensors, write_tensors
from fastdet.models.yolo import YOLOv1

MODEL_FILE_NAME = "model.safetensors"
ARCHITECTURES: dict[str, type[Detector]] = {model.architecture: model for model in (SSD300, YOLOv1)}


class NotADetectorError(FastdetError):
    """The file holds tensors, but no whole detector. It may be a backbone."""


def save_model(model: nn.Module, path: str | os.PathLike[str], notes: Mapping[str, Any] | None = None) -> None:
    """Write a detector, wrapped or not, atomically. `notes` are JSON values to keep with it, such as its scores."""
    detector = unwrap(model)
    write_tensors(Path(path), detector.state_dict(), {**describe(detector), "notes": dict(notes or {})})


def load_model(path: str | os.PathLike[str]) -> Detector:
    """The detector in a run folder, a model file or another project's SSD300 checkpoint; on the CPU, in eval mode."""
    path = _model_path(Path(path))
    return _restore(read_tensors(path), path).eval()


def read_notes(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The notes saved with a model. Training leaves its scores there, and how it divided the images."""
    description = read_tensors(_model_path(Path(path)), header_only=True).description
    return dict((description or {}).get("notes", {}))


def _model_path(path: Path) -> Path:
    if not path.is_dir():
        return path
    if not (path / MODEL_FILE_NAME).exists():
        raise FastdetError(f"{path} holds no {MODEL_FILE_NAME}: it is not a run, or its first epoch never ended")
    return path / MODEL_FILE_NAME


def describe(model: Detector) -> dict[str, Any]:
    return {
        "architecture": model.architecture,
        "config": model.config(),
        "classes": model.classes,
        "preprocessing": {"size": model.input_size, "resize": "stretch", "color": "rgb"}
        | model.normalization._asdict(),
    }


def build(description: Mapping[str, Any]) -> Detector:
    """An untrained model like the one that `describe` was given."""
    preprocessing = description["preprocessing"]
    normalization = Normalization(preprocessing["mean"], preprocessing["std"])
    architecture = ARCHITECTURES[description["architecture"]]
    return architecture.from_config(description["config"], description["classes"], normalization)


def _restore(file: TensorFile, path: Path) -> Detector:
    tensors, description = file
    try:
        if description is None:
            model: Detector | None = import_ssd(tensors)
        elif "architecture" not in description:
            raise FastdetError(f"{path} is a state to resume from, not a model; use {path.with_name(MODEL_FILE_NAME)}")
        else:
            model = build(description)
            model.load_state_dict(tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise FastdetError(f"{path} is not a whole SSD300 or YOLOv1 ({brief(error)})") from error
    if model is None:
        raise NotADetectorError(
            f"{path} is not a fastdet, ssd.pytorch or torchvision detector. If it is a backbone, train from it with "
            "--weights."
        )
    return model
