"""The model that a new run starts from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastdet.errors import FastdetError, option_name, option_with_value
from fastdet.models import Detector, load_model
from fastdet.models.darknet import is_body, read_body
from fastdet.models.model_file import ARCHITECTURES, NotADetectorError
from fastdet.training.settings import Settings

_YOLO_SETTINGS = ("head", "input_size", "grid_size", "boxes_per_cell", "hidden", "dropout")
_DEFAULT_BACKBONES = {"ssd300": "vgg16", "yolov1": "darknet"}


class InitialModel(NamedTuple):
    model: Detector
    settings: Settings  # with the model's own filled in
    is_pretrained: bool  # the backbone has learned something already
    is_detector: bool  # so have the heads


def initial_model(settings: Settings, classes: Sequence[str]) -> InitialModel:
    """A new model, or the one in `settings.weights` with its outputs changed to `classes`."""
    if settings.weights is not None:
        try:
            return _from_detector(load_model(settings.weights), settings, classes)
        except NotADetectorError:
            pass  # then it should be the backbone's file
    architecture = settings.model or "ssd300"
    backbone = settings.backbone or _DEFAULT_BACKBONES[architecture]
    options = _yolo_options(settings, architecture)
    if architecture == "ssd300" and is_body(backbone):
        raise FastdetError(f"The backbone {backbone} is a YOLOv1 body; add --model yolov1")
    pretrained = settings.weights or (settings.pretrained and not is_body(backbone))
    constructor: Any = ARCHITECTURES[architecture]
    model = constructor(len(classes), backbone, pretrained=pretrained, classes=classes, **options)
    return InitialModel(model, replace(settings, backbone=backbone, **_shape(model)), bool(pretrained), False)


def _from_detector(model: Detector, settings: Settings, classes: Sequence[str]) -> InitialModel:
    _yolo_options(settings, model.architecture)
    own = _shape(model)
    if isinstance(backbone := model.config()["backbone"], str):
        own["backbone"] = backbone
    elif settings.backbone is not None and not (
        is_body(settings.backbone) and read_body(settings.backbone) == backbone
    ):
        wanted = option_with_value("backbone", settings.backbone)
        raise FastdetError(f"{settings.weights} has a body of its own, but {wanted} was asked for")
    for name, value in own.items():
        if (asked := getattr(settings, name)) not in (None, value):
            has, wanted = option_with_value(name, value), option_with_value(name, asked)
            raise FastdetError(f"{settings.weights} has {has}, but {wanted} was asked for")
    return InitialModel(model.with_classes(classes), replace(settings, **own), True, True)


def _yolo_options(settings: Settings, architecture: str) -> dict[str, Any]:
    options = {name: value for name in _YOLO_SETTINGS if (value := getattr(settings, name)) is not None}
    if options and architecture != "yolov1":
        raise FastdetError(f"{', '.join(map(option_name, options))}: only for --model yolov1")
    return options


def _shape(model: Detector) -> dict[str, Any]:
    return {"model": model.architecture} | {key: own for key, own in model.config().items() if key in _YOLO_SETTINGS}
