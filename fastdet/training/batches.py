"""Which images each step sees, and their way to the device."""

import itertools
import signal
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastdet.data import DetectionDataset, collate
from fastdet.errors import FastdetError
from fastdet.training.distributed import ProcessGroup
from fastdet.training.settings import Settings

Batch = tuple[Tensor, Tensor, Tensor]
Key = int | tuple[int, int]

_MOST_WORKERS = 16
_CORES_PER_CPU_WORKER = 12  # one worker keeps up with about this many cores of convolutions


def training_keys(images: int, batch_size: int, seed: int, first_step: int, group: ProcessGroup) -> Iterator[list[Key]]:
    """This process's `(pass, index)` keys for each step from `first_step` on, without end.

    Shuffled passes follow one another and batches run across their seams. So every batch is full, the workers never
    drain at an epoch's end, and a step's images depend on its number alone, which makes resuming exact.
    """
    first_pass, skipped = divmod(first_step * batch_size, images)
    keys = (
        (number, index)
        for number in itertools.count(first_pass)
        for index in np.random.default_rng([seed, number]).permutation(images).tolist()
    )
    stream = itertools.islice(keys, skipped, None)
    while True:
        batch: list[Key] = list(itertools.islice(stream, batch_size))
        yield batch[group.rank :: group.world_size]


def worker_count(settings: Settings, group: ProcessGroup) -> int:
    """The default is never recorded in the settings, as the run may be resumed on another machine."""
    if settings.workers is not None:
        return settings.workers
    if group.device.type == "cpu":
        return group.cores // _CORES_PER_CPU_WORKER
    return min(max(group.cores - 2, 1), _MOST_WORKERS)  # two cores launch kernels and pin memory


class BatchLoader:
    """Loads each list of keys as one batch on `device`. Its workers live as long as it does."""

    def __init__(
        self, dataset: DetectionDataset, keys: Iterable[list[Key]], workers: int, device: torch.device
    ) -> None:
        self._device = device
        self._loader = DataLoader(
            _Batches(dataset),
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            persistent_workers=workers > 0,
            worker_init_fn=_ignore_interrupts,
            generator=torch.Generator(),  # leaves the global generator alone
        )

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            if isinstance(batch, str):
                raise FastdetError(batch)
            images, boxes, labels = (tensor.to(self._device, non_blocking=True) for tensor in batch)
            yield images, boxes, labels


class _Batches(Dataset[Batch | str]):
    def __init__(self, dataset: DetectionDataset) -> None:
        self._dataset = dataset

    def __getitem__(self, keys: Any) -> Batch | str:
        try:
            return collate([self._dataset[key] for key in keys])
        except FastdetError as error:
            return str(error)  # raised in a worker, it would come back wrapped in a traceback


def _ignore_interrupts(_worker: int) -> None:
    """Ctrl-C reaches the workers too, but the last step still needs its batch."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
