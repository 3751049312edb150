"""The user's own code in a run, and TensorBoard."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

from fastdet.data import Augmentation
from fastdet.data.dataset import Transform
from fastdet.errors import FastdetError
from fastdet.training.history import Epoch
from fastdet.training.settings import Settings


@dataclass(frozen=True)
class Hooks:
    augmentation: Augmentation | Transform | None = None
    on_epoch: Callable[[Epoch], object] | None = None

    def check(self, settings: Settings) -> None:
        if settings.augmentation == "custom" and not (
            callable(self.augmentation) or isinstance(self.augmentation, Augmentation)
        ):
            raise FastdetError(
                "A custom augmentation must be given to fastdet.train as a function or an Augmentation, and again to "
                f"resume, since a run cannot store it; got {self.augmentation!r}"
            )
        if not (self.on_epoch is None or callable(self.on_epoch)):
            raise FastdetError(f"on_epoch must be a function, got {self.on_epoch!r}")
        if settings.tensorboard and not find_spec("tensorboard"):
            raise FastdetError("Logging to TensorBoard needs one more package: run `pip install tensorboard`")


class TensorBoardLog:
    """Goes on after `history`, and hides any later epochs that an earlier session or run left in the folder."""

    def __init__(self, folder: Path, history: list[Epoch]) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=len(history) + 1)

    def add(self, row: Epoch) -> None:
        for name, value in asdict(row).items():
            if name != "epoch" and value is not None:
                self._writer.add_scalar(name, value, row.epoch)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
