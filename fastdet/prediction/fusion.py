"""A faster forward pass on x86 CPUs, with the fused oneDNN operators that `torch.compile` uses, but no compiling.

Each convolution takes in the batch norm, residual sum and activation that follow it, and has its weights put in
oneDNN's order once instead of at every call. Where ONNX Runtime is installed, single images in float32 go to it.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdet.prediction.onnx_format import missing
from fastdet.prediction.onnx_replay import OnnxReplay
from fastdet.prediction.recording import (
    NotRecordable,
    Recording,
    Replay,
    Step,
    Value,
    convolution_arguments,
    leaves,
    pair,
    record,
)

# glibc hands blocks of 32 MB and more back to the system when they are freed, and each reuse then costs a page fault
# per 4 KB. Two threads therefore take a batch in pieces whose maps are smaller. More threads need more work at once.
_PIECE_BYTES_PER_THREAD = 12 << 20
_LARGEST_REUSED_BLOCK = 31 << 20
_THREADS_BUSY_WITH_ONE_IMAGE = 4  # in ONNX Runtime

# PyTorch's name: oneDNN's, and the keywords that hold its scalars.
_ACTIVATIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "relu": ("relu", ()),
    "leaky_relu": ("leaky_relu", ("negative_slope",)),
    "hardtanh": ("hardtanh", ("min_val", "max_val")),
    "hardswish": ("hardswish", ()),
    "hardsigmoid": ("hardsigmoid", ()),
    "silu": ("swish", ()),
}


def can_fuse(device: torch.device, dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled  # type: ignore[no-untyped-call]
    if not (device.type == "cpu" and is_x86 and has_onednn):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class FusedNetwork:
    """Gives the outputs of `network` for batches of images like `example [1,3,H,W]`.

    Make it and call it in inference mode, and under the same autocast. The network must be in evaluation mode.

    Raises:
        NotRecordable: if the network's path depends on the pixels.
    """

    def __init__(self, network: Callable[[Tensor], Any], example: Tensor, batch_size: int) -> None:
        self._network, self._example = network, example
        self._recording = record(network, example)
        outputs = (value for step in self._recording.steps for value in step.outputs)
        largest = max(value.shape.numel() * value.dtype.itemsize for value in outputs)
        pieces = -(-batch_size * largest // (_PIECE_BYTES_PER_THREAD * torch.get_num_threads()))
        self._piece_size = max(batch_size // pieces, 1)
        while batch_size % self._piece_size > self._piece_size // 4:  # what is left over goes one image at a time
            self._piece_size -= 1
        torch.empty(_LARGEST_REUSED_BLOCK, dtype=torch.uint8, device="cpu")  # glibc reuses blocks up to one it has seen
        self._in_onnx_runtime: OnnxReplay | None = None
        if not missing("onnx", "onnxruntime"):
            with suppress(NotRecordable):
                self._in_onnx_runtime = OnnxReplay(self._recording)
                if torch.get_num_threads() <= _THREADS_BUSY_WITH_ONE_IMAGE:
                    self._piece_size = 1

    def __call__(self, images: Tensor) -> Any:
        outputs = []
        for piece in images.split(self._piece_size):  # type: ignore[no-untyped-call]
            if len(piece) == self._piece_size > 1:
                outputs.append(self._run_piece(piece))
            else:
                outputs += map(self._in_onnx_runtime or self._run_one, piece.split(1))
        if len(outputs) == 1:
            return outputs[0]
        if isinstance(outputs[0], Tensor):
            return torch.cat(outputs)
        return type(outputs[0])(*map(torch.cat, zip(*outputs, strict=True)))

    @cached_property
    def _run_one(self) -> Replay:
        return Replay(fuse(self._recording))

    @cached_property
    def _run_piece(self) -> Replay:
        piece = self._example.expand(self._piece_size, -1, -1, -1).contiguous(memory_format=torch.channels_last)
        return Replay(fuse(record(self._network, piece)))


@dataclass
class _Convolution:
    """A convolution with what it has taken in so far."""

    input: Value
    output: Value
    weight: Tensor
    bias: Tensor
    geometry: tuple[list[int], list[int], list[int], int]  # padding, stride, dilation and groups
    residual: Value | None = None
    activation: str = "none"
    scalars: list[float] = field(default_factory=list)

    def as_step(self) -> Step:
        dtype, shape = self.output.dtype, list(self.input.shape)
        weight = self.weight.to(dtype, memory_format=torch.channels_last)
        weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry, shape)
        operator: Any = torch.ops.mkldnn._convolution_pointwise
        constants: tuple[Any, ...] = (weight, self.bias.to(dtype), *self.geometry)
        if self.residual is None:
            operator, inputs = operator.default, [self.input]
            constants += (self.activation, self.scalars, "")
        else:
            operator, inputs = operator.binary, [self.input, self.residual]
            constants += ("add", None, None if self.activation == "none" else self.activation, [], None)

        def convolve(features: Tensor, *residual: Tensor) -> Any:
            return operator(features if features.dtype == dtype else features.to(dtype), *residual, *constants)

        return Step(convolve, tuple(inputs), {}, [self.output])

    def as_product(self) -> Step:
        """For a 1 x 1 map, as in squeeze-and-excitation, where oneDNN takes longer to find its kernel than to run."""
        dtype, shape = self.output.dtype, self.output.shape
        weight, bias = self.weight.flatten(1).T.to(dtype).contiguous(), self.bias.to(dtype)

        def multiply(features: Tensor) -> Tensor:
            return torch.addmm(bias, features.flatten(1), weight).view(shape)

        return Step(multiply, (self.input,), {}, [self.output])


def fuse(recording: Recording) -> Recording:
    """The same computation in fewer steps. Only neighbours merge, so whatever works in place keeps its order."""
    uses = Counter(leaves(recording.result, Value) + [value for step in recording.steps for value in step.inputs])
    pending, steps = deque(recording.steps), []
    unshared: set[Value] = set()  # no view of these exists
    while pending:
        step = pending.popleft()
        if step.function is torch.conv2d:
            step = _fuse_convolution(step, pending, uses, unshared)
            unshared.update(value for value in step.outputs if uses[value] == 1)
        elif step.name in ("mul", "add") and recording.input.shape == step.outputs[0].shape:
            step = replace(step, args=tuple(_spread(argument, recording.input.shape) for argument in step.args))
        steps.append(step)
    return replace(recording, steps=steps)


def _spread(argument: Any, shape: Sequence[int]) -> Any:
    """The normalisation's constants for every pixel. Broadcast along three channels, they would not vectorise."""
    if not isinstance(argument, Tensor) or argument.shape != (shape[1], 1, 1):
        return argument
    return argument.expand(1, *shape[1:]).contiguous(memory_format=torch.channels_last)


def _fuse_convolution(step: Step, pending: deque[Step], uses: Counter[Value], unshared: set[Value]) -> Step:
    """Takes the steps that it makes needless out of `pending`."""
    input, weight, bias, stride, padding, dilation, groups = convolution_arguments(*step.args, **step.kwargs)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    geometry = (pair(padding), pair(stride), pair(dilation), groups)
    convolution = _Convolution(input, step.outputs[0], weight.float(), bias.float(), geometry)

    def take(absorb: Callable[..., bool], *context: Any) -> None:
        is_sole_user = pending and uses[convolution.output] == 1 and convolution.output in pending[0].inputs
        if is_sole_user and absorb(convolution, pending[0], *context):
            (convolution.output,) = pending.popleft().outputs

    take(_absorb_batch_norm)
    if (*input.shape[2:], *weight.shape[2:], *convolution.output.shape[2:], groups) == (1,) * 7:
        return convolution.as_product()
    take(_absorb_sum, unshared)
    take(_absorb_activation)
    return convolution.as_step()


def _absorb_batch_norm(convolution: _Convolution, step: Step) -> bool:
    if step.function is not F.batch_norm or step.kwargs["training"] or len(step.inputs) > 1:
        return False
    _, mean, variance = step.args
    gain, shift = step.kwargs["weight"], step.kwargs["bias"]
    scale = (variance + step.kwargs["eps"]).rsqrt() * (1 if gain is None else gain)
    convolution.weight = convolution.weight * scale[:, None, None, None]
    convolution.bias = (convolution.bias - mean) * scale + (0 if shift is None else shift)
    return True


def _absorb_sum(convolution: _Convolution, step: Step, unshared: set[Value]) -> bool:
    if step.name not in ("add", "add_") or step.kwargs or len(step.inputs) != 2 or len(step.args) != 2:
        return False
    own = convolution.output
    (other,) = (value for value in step.inputs if value is not own)
    would_change_other = step.name == "add_" and step.args[0] is other and other not in unshared
    if would_change_other or (other.shape, other.dtype) != (own.shape, own.dtype):
        return False
    convolution.residual = other
    return True


def _absorb_activation(convolution: _Convolution, step: Step) -> bool:
    name, keywords = _ACTIVATIONS.get(step.name.removesuffix("_"), (None, ()))
    if name is None or (convolution.residual is not None and name != "relu") or set(keywords) - set(step.kwargs):
        return False
    convolution.activation, convolution.scalars = name, [float(step.kwargs[keyword]) for keyword in keywords]
    return True
