"""Where a run stands: all of its state except the tensors."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from fastdet.training.history import Epoch


@dataclass
class Position:
    steps_per_epoch: int  # settled at the start, so that removing an image moves no epoch's end
    step: int = 0
    progress: float = 0.0  # of the schedule, 0..1
    seconds: float = 0.0  # over all sessions
    learning_rate: float = 0.0
    history: list[Epoch] = field(default_factory=list)

    # The epoch in hand.
    epoch_steps: int = 0
    epoch_loss: float = 0.0  # summed over its steps
    epoch_seconds: float = 0.0

    validated_at_step: int = 0
    validation_images: int | None = None  # settled at the first validation, so that all scores compare
    validation_seconds: float | None = None

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return replace(cls(**values), history=[Epoch(**row) for row in values["history"]])
