"""A data set as a model will see it in training: sample pictures, and the truths that the model has no place for."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastdet.data import DatasetError, DetectionDataset, Split
from fastdet.drawing import draw_boxes, save_picture, tile
from fastdet.errors import FastdetError
from fastdet.models import SSD300
from fastdet.training.capacity import fit_priors, unrepresentable_boxes
from fastdet.training.distributed import ProcessGroup
from fastdet.training.initial_model import initial_model
from fastdet.training.recipes import AUGMENTATIONS
from fastdet.training.settings import Settings

_SAMPLE_SIDE = 400
_CAUSES = {
    "ssd300": "too small or thin for every prior",
    "yolov1": "in a cell that another truth owns; a larger --grid-size has room for more",
}


class Unrepresentable(NamedTuple):
    model: str
    boxes: int
    out_of: int

    def __str__(self) -> str:
        text = f"{self.model} cannot represent {self.boxes:,} of the {self.out_of:,} training boxes"
        return f"{text}: they are {_CAUSES[self.model]}" if self.boxes else text


def count_unrepresentable(
    split: Split, model: str = "ssd300", *, backbone: str | None = None, grid_size: int = 7
) -> Unrepresentable:
    """Counts, before augmentation, with the input and the priors that default training would fit to the split."""
    if model not in _CAUSES:
        raise FastdetError(f"model must be one of {', '.join(_CAUSES)}; got {model!r}")
    body = "tiny" if model == "yolov1" else backbone or "vgg16"
    chosen: dict[str, Any] = {"model": model, "backbone": body, "grid_size": grid_size if model == "yolov1" else None}
    detector = initial_model(Settings(**chosen, pretrained=False), split, ProcessGroup(torch.device("cpu"))).model
    if isinstance(detector, SSD300):
        fit_priors(detector, split)
    return Unrepresentable(model, *unrepresentable_boxes(detector, split))


def draw_samples(
    split: Split, path: str | os.PathLike[str], *, augmentation: str = "none", count: int = 16, seed: int = 0
) -> None:
    """Saves a sheet of random images with the boxes that training would use. `augmentation` is as in training."""
    if augmentation not in AUGMENTATIONS:
        raise FastdetError(f"augmentation must be one of {', '.join(map(str, AUGMENTATIONS))}; got {augmentation!r}")
    samples = DetectionDataset(split, _SAMPLE_SIDE, AUGMENTATIONS[augmentation], seed)
    pictures = []
    for index in np.random.default_rng(seed).permutation(len(split))[:count].tolist():
        with suppress(DatasetError):  # training leaves a damaged image out too
            image, boxes, labels = samples[0, index]
            pictures.append(draw_boxes(image.permute(1, 2, 0).numpy(), boxes * _SAMPLE_SIDE, labels, split.classes))
    if not pictures:
        raise FastdetError(f"Cannot draw {path}: none of the sample images can be read")
    save_picture(tile(pictures), Path(path))
