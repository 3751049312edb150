"""Every setting of a training run. This module loads no torch, so that `--help` is instant."""

import math
import os
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from fastdet.errors import FastdetError, option_name

Format = Literal["voc", "coco", "yolo", "labelme", "cvat", "csv"]
FORMAT_HELP = "Which labels to read, in a folder that has several kinds."


def _setting(group: str, help: str, default: Any = None, *, low: float | None = None, high: float = math.inf) -> Any:
    """A field with its place and text in `--help`. A number must lie in `low..high`."""
    return field(default=default, metadata={"group": group, "help": help, "range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword arguments of `fastdet.train`, and the options of `fastdet train`. None leaves it to the recipe."""

    model: Literal["ssd300", "yolov1"] | None = _setting(
        "Model", "The detector. Default: ssd300, or that of --weights."
    )
    backbone: str | None = _setting(
        "Model",
        "Any timm name, such as resnet18.a1_in1k. For ssd300 also vgg16 (the default); for yolov1 also darknet (the "
        "default), tiny or a YAML body.",
    )
    pretrained: bool = _setting("Model", "Download the backbone's ImageNet weights, where it has any.", True)
    weights: str | None = _setting(
        "Model", "Start from this run, model file, checkpoint or backbone file. Its classes may differ."
    )
    head: Literal["fc", "conv"] | None = _setting(
        "Model", "yolov1's head. Default: conv on tiny and timm backbones, else the paper's fc."
    )
    input_size: int | None = _setting("Model", "yolov1's image side. Default: 448.", low=1)
    grid_size: int | None = _setting("Model", "yolov1's cells per side. Default: 7.", low=1)
    boxes_per_cell: int | None = _setting("Model", "yolov1's boxes per cell. Default: 2.", low=1)
    hidden: int | None = _setting("Model", "Width of yolov1's fc head. Default: 4096.", low=1)
    dropout: float | None = _setting("Model", "Dropout in yolov1's fc head. Default: 0.2.", low=0, high=1)

    classes: str | None = _setting("Data", "A YAML file whose key `classes` gives the class names and their order.")
    format: Format | None = _setting("Data", FORMAT_HELP)  # noqa: RUF009
    train_split: str | None = _setting("Data", "The split to train on, if not the usual one.")

    epochs: int | None = _setting("Length", "Passes over the training images. Default: by the set's size.", low=1)
    minutes: float | None = _setting("Length", "Fit the whole run, validation included, into this time.", low=1e-3)
    validate_every: int | None = _setting(
        "Length", "Epochs between validations. Default: 1 up to 20 epochs, else as often as is cheap.", low=1
    )

    recipe: Literal["default", "paper"] = _setting(
        "Recipe", "Fills in the settings below: fastdet's own, or those of the model's paper.", "default"
    )
    batch_size: int | None = _setting("Recipe", "Images per step, over all processes.", low=1)
    optimizer: Literal["adamw", "sgd"] | None = _setting("Recipe", "The optimiser.")
    learning_rate: float | None = _setting("Recipe", "The peak learning rate.", low=0)
    backbone_rate: float | None = _setting("Recipe", "The backbone's learning rate, as a share of that.", low=0)
    momentum: float | None = _setting("Recipe", "SGD's momentum, or AdamW's first beta.", low=0, high=0.9999)
    weight_decay: float | None = _setting("Recipe", "Weight decay, except on biases and norms.", low=0)
    schedule: Literal["cosine", "steps"] | None = _setting("Recipe", "cosine, or the paper's two tenfold drops.")
    warmup: float | None = _setting("Recipe", "The share of the run in which the rate rises.", low=0, high=0.99)
    clip_value: float | None = _setting("Recipe", "Clip each gradient value to this; 0 is off.", low=0)
    clip_norm: float | None = _setting("Recipe", "Clip the gradients' norm to this; 0 is off.", low=0)
    localization_weight: float | None = _setting("Recipe", "A factor on the loss's box term.", low=0)
    augmentation: Literal["gentle", "ssd", "yolo", "none"] | None = _setting("Recipe", "How images are varied.")
    freeze: int | None = _setting("Recipe", "Fix the backbone's layers up to this stride; 0 trains all.", low=0)
    average: bool | None = _setting("Recipe", "Validate and save a moving average of the weights.")
    fit_priors: bool | None = _setting("Recipe", "Shrink a new ssd300's priors to suit the set's small objects.")
    background_start: bool | None = _setting("Recipe", "Start a new model's outputs at 'no object'.")

    device: str = _setting("Run", "auto, cpu, cuda, cuda:1, ...", "auto")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "Run", "auto takes a half precision where the hardware has one.", "auto"
    )
    workers: int | None = _setting("Run", "Loader processes per training process. Default: by the cores.", low=0)
    seed: int = _setting("Run", "Seeds weights, order, augmentation and the held-out split.", 0, low=0, high=2**32 - 1)
    resume: bool = _setting("Run", "Go on with the run in --out, with its saved settings.", False)
    overwrite: bool = _setting("Run", "Replace the run in --out.", False)
    progress: bool = _setting("Run", "Report progress on standard error.", True)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if isinstance(value, os.PathLike) or (setting.name == "device" and value is not None):
                object.__setattr__(self, setting.name, value := str(value))
            if value is not None or setting.default is not None:
                _check(option_name(setting.name), value, setting.type, *setting.metadata["range"])
        if self.epochs is not None and self.minutes is not None:
            raise FastdetError(f"Give {option_name('epochs')} or {option_name('minutes')}, not both")
        if self.resume and self.overwrite:
            raise FastdetError(f"Give {option_name('resume')} or {option_name('overwrite')}, not both")


def _check(name: str, value: Any, annotation: Any, low: float | None, high: float) -> None:
    is_optional = type(None) in get_args(annotation)
    kind = get_args(annotation)[0] if is_optional else annotation
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise FastdetError(f"{name} must be one of {', '.join(get_args(kind))}; got {value!r}")
    elif not isinstance(value, int | float if kind is float else kind):
        raise FastdetError(f"{name} must be of type {kind.__name__}, got {value!r}")
    elif low is not None and not (low <= value <= high and value != math.inf):
        limits = f"at least {low} and finite" if high == math.inf else f"from {low} to {high}"
        raise FastdetError(f"{name} must be {limits}, got {value}")
