"""A bound on the weights that building a model may make, so that a file's header cannot ask for gigabytes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


class WeightLimitExceeded(BaseException):
    """Not an `Exception`, so that it passes the handlers around timm's constructors."""


@contextmanager
def weight_limit(limit: int) -> Iterator[None]:
    """Stop this thread at the parameter that passes `limit`. Layers fill theirs later, so it has taken no memory."""
    thread, total = threading.get_ident(), 0

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        if threading.get_ident() == thread:
            total += parameter.numel()
            if total > limit:
                raise WeightLimitExceeded

    with register_module_parameter_registration_hook(count):
        yield
