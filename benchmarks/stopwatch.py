"""Timing of a job from inside, once it has reached its steady state."""

import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

GPU_LOAD = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]


class Finished(Exception):
    pass


class Stopwatch:
    """Times `measured` ticks that follow `warm_up` ticks, then raises Finished. On a GPU it also samples its load."""

    def __init__(self, device, warm_up, measured):
        self._on_gpu, self._warm_up, self._measured, self._ticks = device == "cuda", warm_up, measured, 0

    def tick(self, *_):
        self._ticks += 1
        if self._ticks not in (self._warm_up, self._warm_up + self._measured):
            return
        if self._on_gpu:
            torch.cuda.synchronize()
        if self._ticks == self._warm_up:
            self._sampler = self._on_gpu and subprocess.Popen(GPU_LOAD, stdout=subprocess.PIPE, text=True)
            self._started = time.perf_counter()
            return
        self.ticks_per_second = self._measured / (time.perf_counter() - self._started)
        if self._sampler:
            self._sampler.terminate()
            samples = [float(line) for line in self._sampler.communicate()[0].split()]
            self.idle_share = 1 - sum(samples) / len(samples) / 100
        raise Finished

    @contextmanager
    def phases(self):
        """Yields the mean seconds per measured step in each phase of any training loop on the CPU."""
        seconds, phase, since = defaultdict(float), "loading", time.perf_counter()

        def enter(following, ended=None):
            nonlocal phase, since
            now = time.perf_counter()
            if self._ticks >= self._warm_up:
                seconds[ended or phase] += (now - since) / self._measured
            phase, since = following, now

        def before_layer(layer, _):
            if isinstance(layer, torch.nn.Conv2d) and phase == "loading":
                enter("forward")

        def after_layer(layer, *_):
            if isinstance(layer, torch.nn.Conv2d):
                enter("loss", ended="forward")

        def backward(*arguments, original=torch.autograd.backward, **options):
            enter("backward")
            original(*arguments, **options)

        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(before_layer))
            hooks.enter_context(register_module_forward_hook(after_layer))
            hooks.enter_context(mock.patch.object(torch.autograd, "backward", backward))
            hooks.enter_context(register_optimizer_step_pre_hook(lambda *_: enter("optimiser")))
            hooks.enter_context(register_optimizer_step_post_hook(lambda *_: enter("loading")))
            yield seconds
