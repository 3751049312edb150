"""Splits a step's time between the network and the box work, without knowing what does the box work."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager

from torch.utils._pytree import tree_leaves


class StepClock:
    """All of a forward pass outside the network's modules is box work, and so is the backward pass of all that."""

    def __init__(self, network):
        self.seconds, self._network, self._nodes = Counter(), network, set()

    def enter(self, phase):
        now = time.perf_counter()
        self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def switch(self, phase, results):
        """End the current phase. It will be charged for the gradients of its results too."""
        ended = self._phase
        self.enter("clock")
        pending = [getattr(result, "grad_fn", None) for result in tree_leaves(results)]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._nodes:
                self._nodes.add(node)
                node.register_prehook(lambda _: self.enter(ended))
                pending += [following for following, _ in node.next_functions]
        self.enter(phase)

    @contextmanager
    def running(self):
        def before(module, *inputs):
            self.switch("network", inputs)

        def after(module, inputs, outputs):
            self.switch("boxes", outputs)

        with ExitStack() as hooks:
            for module in self._network:
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
            self._phase, self._since = "network", time.perf_counter()
            yield self
            self.enter("clock")
        self._nodes.clear()
        del self.seconds["clock"]
