"""SSD300 and YOLOv1 behind one interface, their losses, and their files."""

from fastdet.models.detector import Detector
from fastdet.models.losses import MultiBoxLoss, YoloLoss
from fastdet.models.model_file import load_model, save_model
from fastdet.models.priors import PriorLayout
from fastdet.models.ssd import SSD300, SSDOutputs
from fastdet.models.yolo import YOLOv1

__all__ = [
    "SSD300",
    "Detector",
    "MultiBoxLoss",
    "PriorLayout",
    "SSDOutputs",
    "YOLOv1",
    "YoloLoss",
    "load_model",
    "save_model",
]
