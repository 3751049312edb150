"""A network's forward pass as a flat list of PyTorch calls, to rewrite and replay.

`torch.fx` would do, but while it traces it replaces `nn.Module.__call__` for every thread, and it fails on many timm
models; `torch.export` takes seconds. Recording takes milliseconds, and holds for one shape of input.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

# What a network may ask of a tensor without its path coming to depend on the pixels.
_SHAPE_QUERIES = {"__get__", "__len__", "dim", "is_contiguous", "is_floating_point", "numel", "size", "stride"}
# These do nothing if they hand back their argument.
_OFTEN_IDLE = {"dropout", "float", "to"}


class NotRecordable(Exception):
    """A replay could differ from the network."""


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor that depends on the input. All other tensors are constants."""

    shape: torch.Size
    dtype: torch.dtype


@dataclass
class Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def inputs(self) -> list[Value]:
        return leaves((self.args, self.kwargs), Value)


@dataclass
class Recording:
    input: Value
    steps: list[Step] = field(default_factory=list)
    result: Any = None  # the network's, with values for its tensors


def leaves(nested: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    map_aggregate(nested, lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None)
    return found


def convolution_arguments(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> tuple[Any, ...]:
    """Those of `torch.conv2d`, however they were passed."""
    return input, weight, bias, stride, padding, dilation, groups


def pair(value: int | Sequence[int]) -> list[int]:
    return [value, value] if isinstance(value, int) else [value[0], value[-1]]


def record(network: Callable[[Tensor], Any], example: Tensor) -> Recording:
    """The calls that `network` makes for an input of this shape and dtype. Its convolutions are not computed."""
    recorder = _Recorder(example)
    with recorder:
        result = network(example)
    recorder.recording.result = recorder.with_values(result)
    return recorder.recording


class Replay:
    """Runs a recording, and frees each tensor after its last use."""

    def __init__(self, recording: Recording) -> None:
        self._input, self._result = recording.input, recording.result
        self._steps = []
        needed = set(leaves(recording.result, Value))
        for step in reversed(recording.steps):
            last_used = {*step.inputs, *step.outputs} - needed
            needed |= last_used
            is_flat = len(step.inputs) == sum(isinstance(argument, Value) for argument in step.args)
            self._steps.append((step, is_flat, last_used))
        self._steps.reverse()

    def __call__(self, input: Tensor) -> Any:
        tensors = {self._input: input}

        def look_up(leaf: Any) -> Any:
            return tensors[leaf] if isinstance(leaf, Value) else leaf

        for step, is_flat, last_used in self._steps:
            if is_flat:
                result = step.function(*map(look_up, step.args), **step.kwargs)
            else:
                result = step.function(*map_aggregate(step.args, look_up), **map_aggregate(step.kwargs, look_up))
            if isinstance(result, Tensor):
                tensors[step.outputs[0]] = result
            else:
                tensors.update(zip(step.outputs, leaves(result, Tensor), strict=True))
            for value in last_used:
                del tensors[value]
        return map_aggregate(self._result, look_up)


class _Recorder(TorchFunctionMode):
    """Convolutions give NaN here, so a constant with a NaN was computed from the input by a call that was not seen."""

    def __init__(self, example: Tensor) -> None:
        super().__init__()
        self._values: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.recording = Recording(self._new_value(example))

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = leaves((args, kwargs), Tensor)
        constants = [tensor for tensor in tensors if tensor not in self._values]
        if len(constants) == len(tensors):
            return function(*args, **kwargs)
        step = Step(function, self.with_values(tuple(args)), dict(self.with_values(kwargs)), [])
        result = _skip_convolution(step, *args, **kwargs) if function is torch.conv2d else function(*args, **kwargs)
        outputs = leaves(result, Tensor)
        if (not outputs and step.name in _SHAPE_QUERIES) or (step.name in _OFTEN_IDLE and result is tensors[0]):
            return result
        if not outputs or any(output is constant for output in outputs for constant in constants):
            raise NotRecordable(f"{step.name} reads the pixels, or writes them into a constant")
        step.outputs = [self._new_value(output) for output in outputs]
        self.recording.steps.append(step)
        return result

    def with_values(self, nested: Any) -> Any:
        def replace(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if leaf in self._values:
                return self._values[leaf]
            if not isinstance(leaf, nn.Parameter) and leaf.isnan().any():
                raise NotRecordable("a tensor was computed out of sight")
            return leaf

        return map_aggregate(nested, replace)

    def _new_value(self, tensor: Tensor) -> Value:
        value = self._values[tensor] = Value(tensor.shape, tensor.dtype)
        return value


def _skip_convolution(step: Step, *args: Any, **kwargs: Any) -> Tensor:
    recorded_input, _, _, _, padding, *_ = convolution_arguments(*step.args, **step.kwargs)
    if step.inputs != [recorded_input] or isinstance(padding, str):
        raise NotRecordable("a convolution has weights that depend on the pixels, or padding by name")
    input, *others = convolution_arguments(*args, **kwargs)
    none = torch.conv2d(input[:0], *others)
    shape = (len(input), *none.shape[1:])
    return torch.empty(shape, dtype=none.dtype, device=none.device, memory_format=torch.channels_last).fill_(torch.nan)
