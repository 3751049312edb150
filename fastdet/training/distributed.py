"""The processes that train together under `torchrun`. A plain run is a group of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.hardware import choose_device, usable_cores


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    host_group: Any = None  # carries CPU tensors, so that agreeing on a number never waits for a GPU

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """This process's share of its machine's cores."""
        return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over all processes, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self.host_group if tensor.is_cpu else None)
        return tensor

    def max(self, *values: float) -> list[float]:
        """Each value's maximum over all processes."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.host_group)
        return tensor.tolist()

    def broadcast(self, tensors: Iterator[Tensor]) -> None:
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def gather(self, text: str) -> list[str]:
        """Every process's text, by rank. It travels as numbers, because torch's object collectives unpickle."""
        own = list(os.fsencode(text))
        (length,) = self.max(len(own))
        if self.world_size == 1 or not length:
            return [text] * self.world_size
        texts = torch.zeros(self.world_size, int(length), dtype=torch.uint8)
        texts[self.rank, : len(own)] = torch.tensor(own, dtype=torch.uint8)
        return [os.fsdecode(bytes(row).rstrip(b"\0")) for row in self.sum(texts).tolist()]

    @contextmanager
    def shared_errors(self) -> Iterator[None]:
        """If the block raises a `FastdetError` in any process, it does in all, so that none waits for the others."""
        try:
            yield
        except FastdetError as error:
            self.gather(str(error))
            raise
        if message := max(self.gather("")):
            raise FastdetError(message)


def is_alone() -> bool:
    """Whether there is no group to join."""
    return not _is_joined() and int(os.environ.get("WORLD_SIZE", 1)) == 1


def _is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextmanager
def join_process_group(device_name: str) -> Iterator[ProcessGroup]:
    """Join the processes that `torchrun` started, each on its own GPU, or the caller's own process group."""
    device = choose_device(device_name)
    if device.type == "cuda":
        if device.index is None:
            device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}")
        torch.cuda.set_device(device)
    if is_alone():
        yield ProcessGroup(device)
        return
    is_joined = _is_joined()
    if not is_joined:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield ProcessGroup(device, dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    if not is_joined:  # skipped after an error, when it could wait for ever on the other processes
        dist.destroy_process_group()
