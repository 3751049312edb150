"""A `DetectionModel` whose criteria are accelerated, whose deep copies are too, and whose pickles are Ultralytics' own.

A checkpoint is a pickled deep copy, and must load without fastdet. So the model keeps its class, and gets two methods
of its own instead: `init_criterion`, since it makes its criterion late and at times anew, and `__getstate__`.
"""

import copy
import weakref
from collections import OrderedDict
from functools import partial
from typing import Any, cast

from torch import nn
from ultralytics.nn.modules.head import Detect
from ultralytics.nn.tasks import DetectionModel

from fastdet.adapters.checks import UnsupportedModelError, require_inherited
from fastdet.adapters.ultralytics import loss


def accelerate(network: Any) -> None:
    if not _is_accelerated(network):
        require_inherited(network, DetectionModel, "loss", "init_criterion")
    if not isinstance(network.model[-1], Detect):
        raise UnsupportedModelError(f"fastdet knows Detect heads, not {type(network.model[-1]).__name__}")
    # A criterion needs the gains, which a model has only once a trainer has set them.
    stand_in = copy.copy(network)
    stand_in.args = None
    loss.accelerate(getattr(network, "criterion", None) or stand_in.init_criterion())
    vars(network).update(_methods(network))


def restore(network: nn.Module) -> None:
    if _is_accelerated(network):
        for name in _methods(network):
            delattr(network, name)
    loss.restore(getattr(network, "criterion", None))


def _is_accelerated(network: nn.Module) -> bool:
    return getattr(vars(network).get("init_criterion"), "func", None) is _init_criterion


def _methods(network: nn.Module) -> dict[str, Any]:
    # Bound methods would make a cycle, and keep each discarded copy's GPU memory until the next collection.
    owner = weakref.ref(network)
    return {"init_criterion": partial(_init_criterion, owner), "__getstate__": partial(_State, owner)}


def _init_criterion(owner: weakref.ref[Any]) -> Any:
    network = owner()
    if network is None:
        raise ReferenceError("keep the accelerated model in a variable while you call its init_criterion")
    criterion = type(network).init_criterion(network)
    loss.accelerate(criterion)
    return criterion


class _State(dict[str, Any]):
    """The state that the model would have without fastdet. Only a deep copy of it is accelerated again."""

    def __init__(self, owner: weakref.ref[Any]) -> None:
        self.network = cast(nn.Module, owner())
        methods = _methods(self.network)
        network_class: Any = type(self.network)
        state = network_class.__getstate__(self.network)
        self.accelerated = {name: value for name, value in state.items() if name not in methods}
        super().__init__(self.accelerated)
        if "criterion" in self:
            self["criterion"] = loss.restored_copy(self["criterion"])

    def __reduce__(self) -> str | tuple[Any, ...]:
        # `torch.load(weights_only=True)` may call OrderedDict, but not dict.
        return OrderedDict(self).__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self.accelerated, memo) | _methods(memo[id(self.network)])
