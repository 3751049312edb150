"""The plot of a run's curves."""

from collections.abc import Sequence
from pathlib import Path

from fastdet.data.own_files import mark_as_own
from fastdet.files import atomic_write
from fastdet.training.history import Epoch

_PANELS = {
    "Loss": {"train_loss": "training", "val_loss": "validation"},
    "Validation AP (COCO protocol)": {"ap50": "AP50", "ap": "AP"},
    "Learning rate": {"learning_rate": "at the epoch's end"},
}


def plot_curves(history: Sequence[Epoch], path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would pick a window system and keep global state
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(13, 4), layout="constrained")
    for position, (title, lines) in enumerate(_PANELS.items(), start=1):
        axes = figure.add_subplot(1, len(_PANELS), position, title=title, xlabel="Epoch")
        for column, label in lines.items():
            known = [row for row in history if getattr(row, column) is not None]
            axes.plot([row.epoch for row in known], [getattr(row, column) for row in known], ".-", label=label)
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    with atomic_write(path) as temporary:
        figure.savefig(temporary, dpi=100)
        mark_as_own(temporary)
