"""A quick look at the kernels' speed against the pure-PyTorch fallback. `benchmarks/` has the careful comparison."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastdet import ops
from fastdet.backends import use_backend
from fastdet.backends.selection import default_backend
from fastdet.models import PriorLayout

_BATCH, _CLASSES, _TRUTHS, _NMS_BOXES = 8, 20, 8, 2000
_SECONDS_EACH = 0.2
_FEWEST_CALLS = 3


class Timing(NamedTuple):
    work: str
    backend: str
    seconds: float
    fallback_seconds: float


def time_kernels(device: torch.device) -> list[Timing]:
    """Median times on the default backend and on the fallback; empty where the fallback is the default."""
    backend = default_backend(device.type)
    if backend == "reference":
        return []
    return [
        Timing(work, backend, _median_seconds(call, backend, device), _median_seconds(call, "reference", device))
        for work, call in _workloads(device).items()
    ]


def format_timings(timings: list[Timing]) -> str:
    if not timings:
        return "There are no native kernels to time here; `fastdet info` says why."
    lines = [f"{'Median time on this machine':<42}{timings[0].backend + ' kernels':>16}{'PyTorch fallback':>19}"]
    lines += [
        f"{work:<42}{1e3 * ours:>13.3f} ms{1e3 * fallback:>16.3f} ms{fallback / ours:>8.1f}x"
        for work, _, ours, fallback in timings
    ]
    return "\n".join(lines)


def _workloads(device: torch.device) -> dict[str, Callable[[], object]]:
    generator = torch.Generator().manual_seed(0)

    def boxes(*shape: int) -> Tensor:
        corners, sides = torch.rand(2, *shape, 2, generator=generator)
        return torch.cat([0.7 * corners, 0.7 * corners + 0.05 + 0.25 * sides], dim=-1).to(device)

    priors = PriorLayout().generate().to(device)
    truths, labels = boxes(_BATCH, _TRUTHS), torch.randint(_CLASSES, (_BATCH, _TRUTHS), generator=generator).to(device)
    offsets = torch.randn(_BATCH, len(priors), 4, generator=generator).to(device).requires_grad_()
    logits = torch.randn(_BATCH, len(priors), _CLASSES + 1, generator=generator).to(device)
    logits[..., 0] += 8  # as after training, nearly every prior is background
    logits.requires_grad_()
    candidates, scores = boxes(_NMS_BOXES), torch.rand(_NMS_BOXES, generator=generator).to(device)

    def loss_and_gradients() -> object:
        return torch.autograd.grad(ops.multibox_loss(offsets, logits, priors, truths, labels), (offsets, logits))

    return {
        f"nms, {_NMS_BOXES:,} boxes": lambda: ops.nms(candidates, scores, 0.5),
        f"match_priors, batch {_BATCH}": lambda: ops.match_priors(priors, truths, labels),
        f"multibox_loss with backward, batch {_BATCH}": loss_and_gradients,
        f"ssd_detect, batch {_BATCH}": lambda: ops.ssd_detect(offsets, logits, priors),
    }


def _median_seconds(call: Callable[[], object], backend: str, device: torch.device) -> float:
    times: list[float] = []
    with use_backend(backend):
        while len(times) <= _FEWEST_CALLS or sum(times[1:]) < _SECONDS_EACH:
            started = time.perf_counter()
            call()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times.append(time.perf_counter() - started)
    return statistics.median(times[1:])  # the first call may compile
