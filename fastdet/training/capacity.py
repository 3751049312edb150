"""Whether a model has a place for the training boxes."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fastdet.data import Split
from fastdet.errors import FastdetError
from fastdet.framing import Framing
from fastdet.models import SSD300, Detector, YOLOv1
from fastdet.prediction.merging import counts_in
from fastdet.training.data import evenly_spread
from fastdet.training.reporter import Reporter

_SAMPLED_IMAGES = 500
_MENTIONED_SHARE = 0.01
_FATAL_SHARE = 0.5


def fit_priors(model: SSD300, train: Split) -> None:
    model.fit_priors(_on_finest_level(train, model.framing))


def _on_finest_level(split: Split, framing: Framing) -> Tensor:
    """The boxes in units of the first level's tiles, which without tiling is 0..1 of the input."""
    sizes, image_sizes = np.unique(np.stack([split.widths, split.heights], axis=1).clip(1), axis=0, return_inverse=True)
    finest = np.array([framing.tile_sizes(*size)[0] * 2 for size in sizes.tolist()], np.float32).reshape(-1, 4)
    return torch.from_numpy((split.boxes / finest[image_sizes.ravel()[split.image_indices]])[~split.ignore])


def _boxes_by_tile(split: Split, framing: Framing) -> Iterator[Tensor]:
    """For each tile, the boxes that are its to report, in 0..1."""
    for record in split:
        boxes = record.boxes[~record.ignore]
        for tile in framing.tiles(record.width, record.height) if len(boxes) else ():
            start, end = np.reshape(tile.window, (2, 2))
            own = (boxes[counts_in(tile, boxes)] - np.tile(start, 2)) / np.tile(end - start, 2)
            yield torch.from_numpy(own).float()


def unrepresentable_boxes(model: Detector, split: Split) -> tuple[int, int]:
    """How many, and out of how many. With tiles, a sample of the images stands for all."""
    if model.framing.tile is None:
        per_image = np.bincount(split.image_indices[~split.ignore], minlength=1).tolist()
        groups = list(torch.split(_on_finest_level(split, model.framing), per_image))
    else:
        groups = list(_boxes_by_tile(evenly_spread(split, _SAMPLED_IMAGES), model.framing))
    if groups and not isinstance(model, YOLOv1):  # only there do boxes compete
        groups = [torch.cat(groups)]
    lost = [model.unrepresentable(own[None], torch.zeros(1, len(own), dtype=torch.int64)) for own in groups if len(own)]
    return sum(lost), sum(map(len, groups))


def check_capacity(model: Detector, train: Split, reporter: Reporter) -> None:
    """Say how many boxes the model cannot represent. YOLOv1 drops those, so it is refused if they are the most."""
    lost, total = unrepresentable_boxes(model, evenly_spread(train, _SAMPLED_IMAGES))
    share = lost / max(total, 1)
    if share < _MENTIONED_SHARE:
        return
    if not isinstance(model, YOLOv1):
        # Each still gets its nearest prior, so SSD300 learns them, though poorly.
        reporter.warn(
            f"SSD300 cannot represent {share:.0%} of the training boxes well: on {model.framing}, they are too "
            "small or thin for every prior. A larger --input-size or a smaller --tile would enlarge them."
        )
        return
    message = (
        f"YOLOv1 cannot learn {share:.0%} of the training boxes: each of its {model.grid_size} x {model.grid_size} "
        "cells can represent one object. Use --model ssd300, --tile, or a larger --grid-size and --input-size."
    )
    if share > _FATAL_SHARE:
        raise FastdetError(message)
    reporter.warn(message)
