"""Which images each step sees, and their way to the device."""

import ctypes
import itertools
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastdet.data import DetectionDataset, collate
from fastdet.data.dataset import samples_per_pass
from fastdet.errors import FastdetError
from fastdet.training.distributed import ProcessGroup
from fastdet.training.interrupts import TERMINATION_SIGNALS
from fastdet.training.settings import Settings

Batch = tuple[Tensor, Tensor, Tensor]
Key = int | tuple[int, int]
_Loaded = tuple[Batch | None, dict[int, str]]

_MOST_WORKERS = 16
_IMAGES_PER_BATCH_OF_TILES = 8  # variety enough; each further one is one more for a worker to decode
_CORES_PER_CPU_WORKER = 12  # one worker keeps up with about this many cores of convolutions


def training_keys(
    dataset: DetectionDataset, batch_size: int, seed: int, first_step: int, group: ProcessGroup
) -> Iterator[list[Key]]:
    """This process's `(pass, index)` keys for each step from `first_step` on, without end.

    Shuffled passes follow one another and batches run across their seams. So every batch is full, the workers never
    drain at an epoch's end, and a step's images depend on its number alone, which makes resuming exact.
    """
    first_pass, skipped = divmod(first_step * batch_size, int(samples_per_pass(np.diff(dataset.offsets)).sum()))
    together = max(batch_size // _IMAGES_PER_BATCH_OF_TILES, 1)
    keys = (
        (number, index)
        for number in itertools.count(first_pass)
        for index in dataset.shuffled(np.random.default_rng([seed, number]), together).tolist()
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
    """Loads each list of keys as one batch on `device`. Its workers live until it is closed.

    An image that cannot be read is noted in `failures`, by its position in the split. Up to `substitutes` later ones
    are tried in its place; failing that, the batch goes without it. A batch without any image is None.
    """

    def __init__(
        self,
        dataset: DetectionDataset,
        keys: Iterable[list[Key]],
        workers: int,
        device: torch.device,
        substitutes: int = 0,
    ) -> None:
        self._device = device
        self.failures: dict[int, str] = {}
        # Any other way to start workers runs the user's script again in each, and Python 3.14 defaults to one.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
        self._is_closed = context.RawValue(ctypes.c_bool)
        self._loader: Iterable[_Loaded] = DataLoader(
            _Batches(dataset, substitutes),
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            persistent_workers=workers > 0,
            worker_init_fn=partial(_outlast_signals, self._is_closed),
            multiprocessing_context=context if workers else None,
            generator=torch.Generator(),  # leaves the global generator alone
        )

    def __iter__(self) -> Iterator[Batch | None]:
        for batch, failures in self._loader:
            self.failures |= failures
            if batch is None:
                yield None
            else:
                images, boxes, labels = (tensor.to(self._device, non_blocking=True) for tensor in batch)
                yield images, boxes, labels

    def close(self) -> None:
        self._is_closed.value = True
        self._loader = ()


class _Batches(Dataset[_Loaded]):
    def __init__(self, dataset: DetectionDataset, substitutes: int) -> None:
        self._dataset, self._tries = dataset, 1 + substitutes

    def __getitem__(self, keys: Any) -> _Loaded:
        samples, failures = [], {}
        for key in keys:
            number, index = key if isinstance(key, tuple) else (0, key)
            for _ in range(self._tries):
                try:
                    samples.append(self._dataset[number, index])
                    break
                except FastdetError as error:  # raised in a worker, it would come back wrapped in a traceback
                    position = self._dataset.image_of(index)
                    failures[position] = str(error)
                    index = int(self._dataset.offsets[position + 1]) % len(self._dataset)
        return collate(samples) if samples else None, failures


def _outlast_signals(is_closed: ctypes.c_bool, _worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach the workers too, but the last step still needs its batch."""

    def exit_if_closed(*_: object) -> None:
        if is_closed.value:  # then it is Python's own way to end a worker
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in TERMINATION_SIGNALS:
        signal.signal(number, exit_if_closed)
