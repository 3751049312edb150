"""Whether a model has a place for the training boxes."""

import torch

from fastdet.data import Split
from fastdet.errors import FastdetError
from fastdet.models import Detector, YOLOv1
from fastdet.training.data import evenly_spread
from fastdet.training.reporter import Reporter

_SAMPLED_IMAGES = 500
_MENTIONED_SHARE = 0.01
_FATAL_SHARE = 0.5


def unrepresentable_boxes(model: Detector, split: Split) -> int:
    boxes = torch.from_numpy(split.normalized_boxes[~split.ignore])
    per_image = torch.from_numpy(split.image_indices[~split.ignore]).bincount(minlength=1).tolist()
    groups = torch.split(boxes, per_image) if isinstance(model, YOLOv1) else [boxes]  # only there do boxes compete
    return sum(
        model.unrepresentable(own[None], torch.zeros(1, len(own), dtype=torch.int64)) for own in groups if len(own)
    )


def check_capacity(model: Detector, train: Split, reporter: Reporter) -> None:
    """Say how many boxes the model cannot represent. YOLOv1 drops those, so it is refused if they are the most."""
    sample = evenly_spread(train, _SAMPLED_IMAGES)
    share = unrepresentable_boxes(model, sample) / max(int((~sample.ignore).sum()), 1)
    if share < _MENTIONED_SHARE:
        return
    if not isinstance(model, YOLOv1):
        # Each still gets its nearest prior, so SSD300 learns them, though poorly.
        reporter.warn(
            f"SSD300 cannot represent {share:.0%} of the training boxes well: at 300 x 300 pixels they are too small "
            "or thin for every prior. Cut the images into tiles to enlarge them."
        )
        return
    message = (
        f"YOLOv1 cannot learn {share:.0%} of the training boxes: each of its {model.grid_size} x {model.grid_size} "
        "cells can represent one object. Use --model ssd300, or a larger --grid-size and --input-size."
    )
    if share > _FATAL_SHARE:
        raise FastdetError(message)
    reporter.warn(message)
