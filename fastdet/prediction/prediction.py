"""What a detector found in one image."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Prediction:
    """One image's detections, by falling score, on the CPU."""

    boxes: Tensor  # [N,4], corners in the image's pixels
    scores: Tensor  # [N]
    labels: Tensor  # [N], positions in the predictor's classes
    names: list[str]  # the labels' class names
    size: tuple[int, int]  # the image's width and height
    path: Path | None  # None for an array
    frame: int | None  # in a video, an animation or a TIFF stack, from 0
    capped: bool  # whether `max_detections` was reached, so that objects may be missing
    best_score: float  # the highest of all, also if it is below `min_score`
