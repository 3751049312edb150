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
    seconds: float  # this epoch's, with its validation
    images_per_second: float  # without the validation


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
