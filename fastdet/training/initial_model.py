"""The model that a new run starts from."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch

from fastdet.data import Split
from fastdet.errors import FastdetError, option_name, option_with_value
from fastdet.framing import Framing, parse_size
from fastdet.models import Detector, load_model
from fastdet.models.darknet import is_body, read_body
from fastdet.models.model_file import ARCHITECTURES, NotADetectorError
from fastdet.training.distributed import ProcessGroup
from fastdet.training.input_choice import choose_framing, is_size_open
from fastdet.training.settings import Settings, size_setting
from fastdet.training.speed import affordable_pixels

_OWN_SETTINGS = {"ssd300": ("shared_head",), "yolov1": ("head", "grid_size", "boxes_per_cell", "hidden", "dropout")}
_PAPER_BACKBONES = {"ssd300": "vgg16", "yolov1": "darknet"}
_CPU_BACKBONE = "resnet18.a1_in1k"


class InitialModel(NamedTuple):
    model: Detector
    settings: Settings  # with the model's own filled in
    is_pretrained: bool  # the backbone has learned something already
    is_detector: bool  # so have the heads


def initial_model(settings: Settings, train: Split, group: ProcessGroup) -> InitialModel:
    """A new model, or the one in `settings.weights` with its outputs changed to the split's classes."""
    earlier = None
    if settings.weights is not None:
        with suppress(NotADetectorError):  # then it should be the backbone's file
            earlier = load_model(settings.weights)
    if earlier is not None:
        settings = _with_shape_of(earlier, settings)
        model, pretrained = earlier.with_classes(train.classes), True
        model.framing = choose_framing(settings, train, earlier.framing)
    else:
        settings = replace(settings, model=settings.model or "ssd300")
        settings = replace(settings, backbone=settings.backbone or _default_backbone(settings, group))
        if settings.model == "ssd300" and settings.shared_head is None:
            settings = replace(settings, shared_head=settings.recipe == "default" and settings.backbone != "vgg16")
        build = _builder(settings)
        if settings.input_size is None and is_size_open(settings):
            framing = choose_framing(settings, train, affordable_pixels(settings, build, group))
        else:
            usual = signature(ARCHITECTURES[str(settings.model)]).parameters["input_size"].default
            framing = choose_framing(settings, train, Framing(parse_size("input_size", settings.input_size or usual)))
        pretrained = settings.pretrained and not is_body(str(settings.backbone))
        torch.manual_seed(settings.seed)
        options = {"classes": train.classes, "input_size": framing.size, "pretrained": settings.weights or pretrained}
        model = build(len(train.classes), **options)
        model.framing = framing
    filled = replace(settings, **_shape(model), **_framing_settings(model.framing, settings))
    return InitialModel(model, filled, pretrained or settings.weights is not None, earlier is not None)


def _default_backbone(settings: Settings, group: ProcessGroup) -> str:
    is_pressed_for_time = settings.recipe == "default" and settings.minutes is not None and group.device.type == "cpu"
    if is_pressed_for_time and settings.weights is None:
        return _CPU_BACKBONE if settings.pretrained or settings.model == "ssd300" else "tiny"
    return _PAPER_BACKBONES[str(settings.model)]


def _builder(settings: Settings) -> Callable[..., Detector]:
    options = _model_options(settings, str(settings.model))
    if settings.model == "ssd300" and is_body(str(settings.backbone)):
        raise FastdetError(f"The backbone {settings.backbone} is a YOLOv1 body; add --model yolov1")
    constructor: Any = ARCHITECTURES[str(settings.model)]
    return partial(constructor, backbone=settings.backbone, **options)


def _framing_settings(framing: Framing, asked: Settings) -> dict[str, Any]:
    if framing.tile is None:
        return {"keep_aspect": framing.keep_aspect, "tile": 0}
    is_input_shaped = framing.with_tiles(max(framing.tile)) == framing
    # In the user's own spelling, so that the same command resumes the run.
    tile = asked.tile or (max(framing.tile) if is_input_shaped else framing.tile)
    return {"keep_aspect": framing.keep_aspect, "tile": tile, "tile_overlap": framing.overlap}


def _with_shape_of(model: Detector, settings: Settings) -> Settings:
    _model_options(settings, model.architecture)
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
    return replace(settings, **own)


def _model_options(settings: Settings, architecture: str) -> dict[str, Any]:
    given = {
        owner: {name: value for name in names if (value := getattr(settings, name)) is not None}
        for owner, names in _OWN_SETTINGS.items()
    }
    for owner, options in given.items():
        if options and owner != architecture:
            raise FastdetError(f"{', '.join(map(option_name, options))}: only for --model {owner}")
    return given[architecture]


def _shape(model: Detector) -> dict[str, Any]:
    shape = {"model": model.architecture, "input_size": size_setting(model.framing.size)}
    return shape | {name: model.config().get(name, False) for name in _OWN_SETTINGS[model.architecture]}
