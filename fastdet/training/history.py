"""What a run records about each epoch."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Epoch:
    """One row of `log.csv`. The validation figures are None for an epoch that was not validated."""

    epoch: int
    train_loss: float
    val_loss: float | None
    learning_rate: float
    ap: float | None
    ap50: float | None
    seconds: float  #: this epoch's, with its validation
    images_per_second: float  #: without the validation


@dataclass(frozen=True)
class TrainingResult:
    """A finished run. `ap` and `ap50` are the saved model's on the validation images (COCO protocol)."""

    model_path: Path
    classes: list[str]
    best_epoch: int
    ap: float
    ap50: float
    seconds: float
    history: list[Epoch]
    min_score: float  #: the model's threshold for prediction
    f1: float | None  #: at that threshold and IoU 0.5; None if the model hit nothing
    best_epoch_share: float  #: under 1 if the time ran out within that epoch
    left_out: list[str]  #: each image that this session could not read, with the cause


def epoch_name(number: int, share: float) -> str:
    return str(number) if share >= 1 else f"{number} ({min(max(share, 0.01), 0.99):.0%} of it)"
