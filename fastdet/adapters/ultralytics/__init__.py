"""Ultralytics' YOLOv8, YOLO11 and YOLO26 detectors, as a `YOLO` object or its `DetectionModel`."""

import ultralytics
from torch import nn
from ultralytics.engine.model import Model
from ultralytics.utils.checks import parse_version

from fastdet.adapters.checks import UnsupportedModelError
from fastdet.adapters.ultralytics import network, yolo

OLDEST = "8.3.200"


def accelerate(model: nn.Module) -> list[str]:
    if parse_version(ultralytics.__version__) < parse_version(OLDEST):
        raise UnsupportedModelError(f"fastdet needs ultralytics {OLDEST} or newer, not {ultralytics.__version__}")
    if isinstance(model, Model):
        yolo.accelerate(model)
        return ["the loss", "NMS in val, predict and track"]
    network.accelerate(model)
    return ["the loss (for train, val and predict, accelerate the YOLO object instead)"]


def restore(model: nn.Module) -> None:
    if isinstance(model, Model):
        yolo.restore(model)
    else:
        network.restore(model)
