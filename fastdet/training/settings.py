"""Every setting of a training run. This module loads no torch, so that `--help` is instant."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from fastdet.errors import FastdetError, option_name
from fastdet.framing import MAX_OVERLAP, Framing, Size, SizeLike, parse_size

Format = Literal["voc", "coco", "yolo", "labelme", "cvat", "csv"]
FORMAT_HELP = "Which labels to read, in a folder that has several kinds."


def _setting(group: str, help: str, default: Any = None, *, low: float | None = None, high: float = math.inf) -> Any:
    """A field with its place and text in `--help`. A number must lie in `low..high`."""
    return field(default=default, metadata={"group": group, "help": help, "range": (low, high)})


def _text_setting(group: str, help: str, metavar: str, tidy: Callable[[Any], Any]) -> Any:
    """A field that is text on the command line, and that `tidy` checks and brings to the form that is saved."""
    return field(default=None, metadata={"group": group, "help": help, "metavar": metavar, "tidy": tidy})


def size_setting(size: Size) -> int | str:
    return size[0] if size[0] == size[1] else f"{size[0]}x{size[1]}"


def _tidy_tile(value: SizeLike) -> int | str:
    tile = Framing((1, 1)).with_tiles(value).tile
    if tile is None:
        return 0
    return tile[0] if str(value).strip().isdecimal() else f"{tile[0]}x{tile[1]}"


def _tidy_classes(value: Any) -> str | list[str]:
    if isinstance(value, str | os.PathLike):
        text = str(value)
        is_file = os.path.exists(text) and not os.path.isdir(text)  # a data folder is often named after its class
        if is_file or text.lower().endswith((".yaml", ".yml")):
            return text
        value = text.split(",")
    if (
        not isinstance(value, list | tuple)
        or not value
        or not all(isinstance(own, str) and own.strip() for own in value)
    ):
        raise FastdetError(f"{option_name('classes')} must be class names or a YAML file, got {value!r}")
    return [name.strip() for name in value]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword arguments of `fastdet.train`, and the options of `fastdet train`. None leaves it to the recipe."""

    model: Literal["ssd300", "yolov1"] | None = _setting(
        "Model", "The detector. Default: ssd300, or that of --weights."
    )
    backbone: str | None = _setting(
        "Model",
        "Any timm name, such as resnet18.a1_in1k. For ssd300 also vgg16; for yolov1 also darknet, tiny or a YAML body. "
        "Default: ResNet-18 with --minutes on a CPU, else the paper's.",
    )
    pretrained: bool = _setting("Model", "Download the backbone's ImageNet weights, where it has any.", True)
    weights: str | None = _setting(
        "Model", "Start from this run, model file, checkpoint or backbone file. Its classes may differ."
    )
    shared_head: bool | None = _setting(
        "Model", "One head for all of ssd300's levels. Default: on timm backbones, in the default recipe."
    )
    head: Literal["fc", "conv"] | None = _setting(
        "Model", "yolov1's head. Default: conv on tiny and timm backbones, else the paper's fc."
    )
    grid_size: int | None = _setting("Model", "yolov1's cells per side. Default: 7.", low=1)
    boxes_per_cell: int | None = _setting("Model", "yolov1's boxes per cell. Default: 2.", low=1)
    hidden: int | None = _setting("Model", "Width of yolov1's fc head. Default: 4096.", low=1)
    dropout: float | None = _setting("Model", "Dropout in yolov1's fc head. Default: 0.2.", low=0, high=1)

    input_size: SizeLike | None = _text_setting(  # noqa: RUF009
        "Images",
        "The model's input, such as 512 or 640x384. Default: by the set's boxes and the time.",
        "SIZE",
        lambda value: size_setting(parse_size("input_size", value)),
    )
    keep_aspect: bool | None = _setting("Images", "Pad images, not stretch them. Default: if wide, tall or mixed.")
    tile: SizeLike | None = _text_setting(  # noqa: RUF009
        "Images",
        "Train on crops and predict on tiles of this many of the image's pixels; 0 is off. Default: for small objects.",
        "SIZE",
        _tidy_tile,
    )
    tile_overlap: float | None = _setting(
        "Images", "The share of a tile that its neighbour shows too. Default: by the boxes.", low=0, high=MAX_OVERLAP
    )

    classes: str | Sequence[str] | None = _text_setting(
        "Data",
        "The classes to learn, in order: names between commas, or a YAML file with the key `classes`. Objects of the "
        "set's other classes become background.",
        "NAMES",
        _tidy_classes,
    )
    format: Format | None = _setting("Data", FORMAT_HELP)  # noqa: RUF009
    train_split: str | None = _setting("Data", "The split to train on, if not the usual one.")

    epochs: int | None = _setting("Length", "Passes over the training images. Default: by the set's size.", low=1)
    minutes: float | None = _setting("Length", "Fit the whole run, validation included, into this time.", low=1e-3)
    validate_every: int | None = _setting(
        "Length", "Epochs between validations. Default: 1 up to 20 epochs, else as often as is cheap.", low=1
    )
    patience: int | None = _setting("Length", "Stop once AP has not risen for this many epochs.", low=1)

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
    augmentation: Literal["gentle", "ssd", "yolo", "none", "custom"] | None = _setting(
        "Recipe", "How images are varied. custom stands for a function given in Python."
    )
    freeze: int | None = _setting("Recipe", "Fix the backbone's layers up to this stride; 0 trains all.", low=0)
    iou_threshold: float | None = _setting("Recipe", "NMS's threshold, in validation and prediction.", low=0, high=1)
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
    tensorboard: bool = _setting("Run", "Log to the folder `tensorboard` in the run too.", False)
    progress: bool = _setting("Run", "Report progress on standard error.", True)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if "tidy" in setting.metadata:
                object.__setattr__(self, setting.name, value if value is None else setting.metadata["tidy"](value))
                continue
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
