"""Ultralytics' YOLOv8, YOLO11 and YOLO26 detectors, as a `YOLO` object or its `DetectionModel`."""

from torch import nn
from ultralytics.engine.model import Model

from fastdet.adapters.ultralytics import network, releases, yolo


def accelerate(model: nn.Module) -> list[str]:
    releases.require_recent()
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
