"""How large an input the machine can train on in the time allowed."""

import math
import time
from collections.abc import Callable

import torch

from fastdet import hardware
from fastdet.models import Detector
from fastdet.training.distributed import ProcessGroup
from fastdet.training.settings import Settings

_LEAST_SAMPLES = 5_000  # with fewer, more steps are worth more than more pixels
_TRIAL_SIDE, _TRIAL_BATCH, _TRIAL_STEPS, _TRIAL_SECONDS = 224, 8, 5, 1.5
_GPU_PIXELS_PER_SECOND = 1_000 * 300**2


def affordable_pixels(settings: Settings, build: Callable[..., Detector], group: ProcessGroup) -> float:
    """Per input. A run of so many epochs has no limit, and so does not depend on the machine."""
    if settings.minutes is None:
        return math.inf
    if group.device.type == "cpu":
        (seconds,) = group.max(_seconds_per_trial_step(settings, build))
        speed = _TRIAL_BATCH * _TRIAL_SIDE**2 / seconds
    else:
        speed = _GPU_PIXELS_PER_SECOND
    return speed * group.world_size * 60 * settings.minutes / _LEAST_SAMPLES


def _seconds_per_trial_step(settings: Settings, build: Callable[..., Detector]) -> float:
    hardware.keep_freed_memory()
    cpu, side = torch.device("cpu"), max(_TRIAL_SIDE, settings.grid_size or 0)
    model = build(1, input_size=side).to(memory_format=torch.channels_last)
    model.freeze(4 if settings.pretrained else 0)
    images = torch.zeros(_TRIAL_BATCH, side, side, 3).permute(0, 3, 1, 2)
    boxes, labels = torch.tensor([[[0.2, 0.2, 0.6, 0.6]]] * _TRIAL_BATCH), torch.zeros(_TRIAL_BATCH, 1).long()
    times: list[float] = []
    while len(times) < 2 or (len(times) < _TRIAL_STEPS and sum(times) < _TRIAL_SECONDS):  # the first one warms up
        started = time.perf_counter()
        with hardware.autocast(cpu, hardware.choose_dtype(cpu, settings.precision)):
            outputs = model(images)
        torch.autograd.backward(model.loss(outputs, boxes, labels))
        times.append(time.perf_counter() - started)
    return min(times) * (_TRIAL_SIDE / side) ** 2
