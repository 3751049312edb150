"""The model file: safetensors, with all that is needed to rebuild the model in its header."""

import operator
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastdet.errors import FastdetError
from fastdet.framing import DEFAULT_OVERLAP, Framing
from fastdet.models.allocation import WeightLimitExceeded, weight_limit
from fastdet.models.detector import (
    DEFAULT_IOU_THRESHOLD,
    DEFAULT_MAX_DETECTIONS,
    DEFAULT_MIN_SCORE,
    Detector,
    Normalization,
    unwrap,
)
from fastdet.models.foreign import import_ssd
from fastdet.models.priors import PriorLayout
from fastdet.models.ssd import SSD300
from fastdet.models.tensor_files import brief, check_finite, read_tensors, write_tensors
from fastdet.models.yolo import YOLOv1
from fastdet.pixel_format import FULL_16_BITS, PixelFormat

MODEL_FILE_NAME = "model.safetensors"
ARCHITECTURES: dict[str, type[Detector]] = {model.architecture: model for model in (SSD300, YOLOv1)}
MAX_DETECTIONS_LIMIT = 100_000  # outputs are padded to this many rows per image

_DISCARDED_WEIGHTS = 32_000_000  # timm builds a backbone's classifier before it drops it


class NotADetectorError(FastdetError):
    """The file holds tensors, but no whole detector. It may be a backbone."""


def save_model(model: nn.Module, path: str | os.PathLike[str], notes: Mapping[str, Any] | None = None) -> None:
    """Write a detector, wrapped or not, atomically. `notes` are JSON values to keep with it, such as its scores."""
    detector = unwrap(model)
    write_tensors(Path(path), detector.state_dict(), {**describe(detector), "notes": dict(notes or {})})


def load_model(path: str | os.PathLike[str], *, priors: PriorLayout | Mapping[str, Any] | None = None) -> Detector:
    """The detector in a run folder, a model file or another project's SSD300 checkpoint; on the CPU, in eval mode.

    `priors`, a `PriorLayout` or some of its fields, is for such a checkpoint, if it was trained with unusual ones.
    """
    path = _model_path(Path(path))
    tensors, description = read_tensors(path)
    if description is not None:
        if "architecture" not in description:
            raise FastdetError(f"{path} is a state to resume from, not a model; use {path.with_name(MODEL_FILE_NAME)}")
        if priors is not None:
            raise FastdetError(f"{path} has its own priors; only another project's checkpoint takes others")
        return restore(description, description["format_version"], tensors, path).eval()
    with _naming_the_file(path):
        model = import_ssd(tensors, priors)
    if model is None:
        raise NotADetectorError(
            f"{path} is not a fastdet, ssd.pytorch or torchvision detector. If it is a backbone, train from it with "
            "--weights."
        )
    check_finite(model.state_dict(), path)
    return model.eval()


def read_notes(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The notes saved with a model. Training leaves its scores there, and how it divided the images."""
    return dict(_read_header(path).get("notes", {}))


def read_classes(path: str | os.PathLike[str]) -> list[str]:
    """A model's class names, without loading it. Other programs' files have none."""
    return list(map(str, _read_header(path).get("classes", ())))


def _read_header(path: str | os.PathLike[str]) -> dict[str, Any]:
    return read_tensors(_model_path(Path(path)), header_only=True).description or {}


def _model_path(path: Path) -> Path:
    if not path.is_dir():
        return path
    if not (path / MODEL_FILE_NAME).exists():
        raise FastdetError(f"{path} holds no {MODEL_FILE_NAME}: it is not a run, or its first epoch never ended")
    return path / MODEL_FILE_NAME


def describe(model: Detector) -> dict[str, Any]:
    framing = model.framing
    preprocessing: dict[str, Any] = {
        "size": model.input_size,
        "resize": "letterbox" if framing.keep_aspect else "stretch",
    }
    preprocessing |= {"color": "rgb", **model.normalization._asdict()}
    if framing.tile is not None:
        preprocessing |= {"tile": framing.tile, "tile_overlap": framing.overlap}
    pixels = {"pixel_range": model.pixel_format.range, "fourth_band_is_alpha": model.pixel_format.fourth_band_is_alpha}
    return {
        "architecture": model.architecture,
        "config": model.config(),
        "classes": model.classes,
        "preprocessing": preprocessing | pixels,
        "postprocessing": {
            "min_score": model.min_score,
            "iou_threshold": model.iou_threshold,
            "max_detections": model.max_detections,
        },
    }


def restore(description: Mapping[str, Any], version: int, weights: Mapping[str, Tensor], path: Path) -> Detector:
    """The model that `describe` described in a file of this format version, with its weights."""
    check_finite(weights, path)
    with _naming_the_file(path):
        if version == 1:
            description = _from_format_1(description)
        try:
            with weight_limit(sum(weight.numel() for weight in weights.values()) + _DISCARDED_WEIGHTS):
                model = _build(description)
        except WeightLimitExceeded:  # almost surely a wrong header, which a model without memory can tell
            with torch.device("meta"):
                skeleton = _build(description)
            skeleton.load_state_dict({name: weight.to("meta") for name, weight in weights.items()}, assign=True)
            model = _build(description)
        model.load_state_dict(weights)
    return model


def _from_format_1(description: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 stored neither the pixel format nor the thresholds, as they were the same for every model."""
    pixels = {"pixel_range": FULL_16_BITS, "fourth_band_is_alpha": True}
    return {
        **description,
        "preprocessing": description["preprocessing"] | pixels,
        "postprocessing": {
            "min_score": DEFAULT_MIN_SCORE,
            "iou_threshold": DEFAULT_IOU_THRESHOLD,
            "max_detections": DEFAULT_MAX_DETECTIONS,
        },
    }


def _build(description: Mapping[str, Any]) -> Detector:
    config, preprocessing, postprocessing = (description[key] for key in ("config", "preprocessing", "postprocessing"))
    if config.get("input_size", preprocessing["size"]) != preprocessing["size"]:
        raise ValueError(f"its header gives two image sizes, {config['input_size']} and {preprocessing['size']}")
    min_score, max_detections = postprocessing["min_score"], operator.index(postprocessing["max_detections"])
    iou_threshold = postprocessing["iou_threshold"]
    if not (0 <= min_score <= 1 and 0 <= iou_threshold <= 1 and 1 <= max_detections <= MAX_DETECTIONS_LIMIT):
        raise ValueError(f"its header has impossible thresholds: {postprocessing}")
    normalization = Normalization(preprocessing["mean"], preprocessing["std"])
    model = ARCHITECTURES[description["architecture"]].from_config(config, description["classes"], normalization)
    model.min_score, model.iou_threshold, model.max_detections = min_score, iou_threshold, max_detections
    tiles = preprocessing.get("tile"), preprocessing.get("tile_overlap", DEFAULT_OVERLAP)
    model.framing = Framing(preprocessing["size"], preprocessing["resize"] == "letterbox", *tiles)
    model.pixel_format = PixelFormat(preprocessing["pixel_range"], preprocessing["fourth_band_is_alpha"])
    return model


@contextmanager
def _naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except FastdetError as error:
        raise FastdetError(f"Cannot build the model of {path}: {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise FastdetError(f"{path} is not a whole SSD300 or YOLOv1 ({brief(error)})") from error
