"""What each recipe puts in the settings that the user left open, and what those settings mean."""

import math
import statistics
from dataclasses import replace
from typing import Any

from torch import nn

from fastdet.data import Augmentation, SSDAugmentation, YoloAugmentation
from fastdet.training.settings import Settings

AUGMENTATIONS: dict[str | None, Augmentation | None] = {
    # SSD's, without what only pays over hundreds of epochs: tiny zoom-outs, tight crops and swapped colours.
    "gentle": SSDAugmentation(
        contrast=0.3, saturation=0.3, hue=8, channel_shuffle_probability=0, max_zoom_out=1.6, min_crop_side=0.6
    ),
    "ssd": SSDAugmentation(),
    "yolo": YoloAugmentation(),
    "none": None,
}

_DROPS = {"ssd300": (2 / 3, 5 / 6), "yolov1": (75 / 135, 105 / 135)}
_LOWEST_RATE = 0.01  # of the peak, where the warm-up starts and the cosine ends
_RATE_PER_WEIGHT = 0.015
_RATE_WITHOUT_BATCH_NORM = 2e-4
_LARGE_SET = 2_000  # images; from here on a GPU's larger batch still leaves plenty of steps
_SHORT_RUN = 200_000  # images seen; up to here a model lacks time more than it overfits

_PAPER_BASE: dict[str, Any] = {
    "optimizer": "sgd",
    "momentum": 0.9,
    "weight_decay": 5e-4,
    "backbone_rate": 1.0,
    "schedule": "steps",
    "warmup": 0.0,
    "clip_value": 0.0,
    "clip_norm": 0.0,
    "localization_weight": 1.0,
    "freeze": 0,
    "iou_threshold": 0.45,
    "average": False,
    "fit_priors": False,
    "background_start": False,
}
_PAPERS: dict[str, dict[str, Any]] = {
    # 120,000 steps on VOC 2007 and 2012 are 232 epochs.
    "ssd300": {"epochs": 232, "batch_size": 32, "learning_rate": 1e-3, "clip_value": 2.0, "augmentation": "ssd"},
    # The clipping is ours: the paper's rate diverges without its ImageNet-trained body.
    "yolov1": {
        "epochs": 135,
        "batch_size": 64,
        "learning_rate": 1e-2,
        "warmup": 0.03,
        "clip_norm": 10.0,
        "augmentation": "yolo",
    },
}


def apply_recipe(
    settings: Settings, *, images: int, gpus: int, processes: int, pretrained: nn.Module | None
) -> Settings:
    """`settings` with every open choice made. `pretrained` is the backbone, unless its weights are random."""
    if settings.recipe == "paper":
        recipe = _PAPER_BASE | _PAPERS[str(settings.model)]
    else:
        recipe = _default_recipe(settings, images, gpus, processes, pretrained)
    if settings.minutes is not None:
        del recipe["epochs"]
    recipe["batch_size"] = min(recipe["batch_size"], max(images, 2 * processes))
    return replace(settings, **{name: value for name, value in recipe.items() if getattr(settings, name) is None})


def _default_recipe(
    settings: Settings, images: int, gpus: int, processes: int, pretrained: nn.Module | None
) -> dict[str, Any]:
    epochs = settings.epochs or min(max(16_000 // images, 50), 500)
    rough_speed = 1_000 * gpus or 40  # images per second
    images_seen = epochs * images if settings.minutes is None else settings.minutes * 60 * rough_speed
    is_short = images_seen <= _SHORT_RUN
    is_vgg, is_sgd = settings.backbone == "vgg16", settings.optimizer == "sgd"
    # Layers without batch norm bear lower rates, above all deep or wide ones that start from random weights.
    adam_rate = 1e-3 if is_vgg else 2e-3
    if settings.head == "fc" or (is_vgg and pretrained is None):
        adam_rate = 3e-4
    batch_size = 32 if gpus and images >= _LARGE_SET else 8
    if is_vgg and not gpus:
        batch_size = 4  # there is time for few steps, and no batch norm that needs more images
    return {
        "epochs": epochs,
        "batch_size": processes * batch_size,
        "optimizer": "adamw",
        "learning_rate": adam_rate * (10 if is_sgd else 1),
        "backbone_rate": 1.0 if pretrained is None or is_sgd else round(_fine_tuning_rate(pretrained) / adam_rate, 3),
        "momentum": 0.9,
        "weight_decay": 5e-4 if is_sgd else 0.05,
        "schedule": "cosine",
        "warmup": 0.05,
        "clip_value": 0.0,
        "clip_norm": 0.0,
        "localization_weight": 0.4 if settings.model == "yolov1" else 1.0,  # YOLO's loss has a factor of 5 already
        "augmentation": "gentle" if is_short else "ssd",
        "freeze": 4 if pretrained is not None and is_short else 0,
        "iou_threshold": 0.6,
        "average": True,
        "fit_priors": True,
        "background_start": True,
    }


def _fine_tuning_rate(backbone: nn.Module) -> float:
    """AdamW's rate for a pretrained backbone.

    Under batch norm a weight's scale means nothing, and differs widely between checkpoints, while AdamW's steps have
    the rate's size. So there the rate follows the weights.
    """
    if not any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules()):
        return _RATE_WITHOUT_BATCH_NORM
    sizes = [float(weight.detach().square().mean().sqrt()) for weight in backbone.parameters() if weight.ndim > 1]
    return _RATE_PER_WEIGHT * statistics.median(sizes)


def rate_factor(settings: Settings, progress: float) -> float:
    """The share of the peak learning rate at `progress`, which runs from 0 to 1."""
    warmup = settings.warmup or 0.0
    if progress < warmup:
        return _LOWEST_RATE + (1 - _LOWEST_RATE) * progress / warmup
    if settings.schedule == "steps":
        return 0.1 ** sum(progress >= drop for drop in _DROPS[str(settings.model)])
    cooled = (progress - warmup) / (1 - warmup)
    return _LOWEST_RATE + (1 - _LOWEST_RATE) * (1 + math.cos(math.pi * cooled)) / 2
