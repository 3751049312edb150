"""Argument checks and conversions, shared by all backends. They run on every call, so the passing path is short."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdet.ops._dispatch import has_values

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
LABELS = (torch.int64,)
MASKS = (torch.bool,)
LARGEST_COUNT = 2**63 - 1


def shape_of(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> torch.Size:
    """The shape of an argument that must be a tensor of one of these dtypes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    return tensor.shape


def wrong_shape(name: str, got: Sequence[int], *wanted: object) -> ValueError:
    return ValueError(f"{name} must have shape [{', '.join(map(str, wanted))}], got {list(got)}")


def check_beside(
    name: str, tensor: Tensor, shape: tuple[int, ...], first: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> None:
    """Check an argument whose shape and device follow from another's."""
    if shape_of(name, tensor, dtypes) != shape:
        raise wrong_shape(name, tensor.shape, *shape)
    if tensor.device != first.device:
        raise ValueError(f"{name} must be on {first.device} with the other arguments, got {tensor.device}")


def box_shape(name: str, boxes: Tensor, *axes: str) -> torch.Size:
    """The shape of an array of boxes with these axes before its 4 columns; a first axis of "..." stands for any."""
    shape = shape_of(name, boxes)
    fits = len(shape) >= len(axes) if axes[0] == "..." else len(shape) == len(axes) + 1
    if not fits or shape[-1] != 4:
        raise wrong_shape(name, shape, *axes, 4)
    return shape


def check_truths(boxes: Tensor, labels: Tensor, first: Tensor, batch: int | None = None) -> None:
    shape = box_shape("boxes", boxes, "B", "G")
    check_beside("boxes", boxes, (shape[0] if batch is None else batch, shape[1], 4), first)
    check_beside("labels", labels, (shape[0], shape[1]), first, LABELS)


def check_label_range(labels: Tensor, num_classes: int) -> None:
    """Raise for a bad label where that needs no wait for a device. Elsewhere the kernels turn their result NaN."""
    if not labels.is_cpu or not has_values(labels) or labels.numel() == 0:
        return
    lowest, highest = map(int, labels.aminmax())
    if lowest < -1 or highest >= num_classes:
        raise ValueError(
            f"labels must be in 0..{num_classes - 1} for {num_classes} classes, or -1 for padding, "
            f"got {lowest if lowest < -1 else highest}"
        )


def ssd_inputs(offsets: Tensor, logits: Tensor, priors: Tensor, dtype_from: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Check SSD's outputs and priors, and convert them. Outputs that share a half dtype keep it, to spare a copy."""
    shape = shape_of("logits", logits)
    if len(shape) != 3 or shape[2] == 0:
        raise wrong_shape("logits", shape, "B", "P", "num_classes + 1")
    check_beside("offsets", offsets, (shape[0], shape[1], 4), logits)
    check_beside("priors", priors, (shape[1], 4), logits)
    dtype = compute_dtype(offsets, logits, priors, dtype_from)
    storage = logits.dtype if dtype is torch.float32 and offsets.dtype is logits.dtype else dtype
    return dense(offsets, storage), dense(logits, storage), constant(priors, dtype)


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    for tensor in tensors:
        if tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype is dtype else tensor.to(dtype, memory_format=torch.contiguous_format)).contiguous()


def constant(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`dense`, for an argument that takes no gradient."""
    return dense(tensor.detach() if tensor.requires_grad else tensor, dtype)


def _converted(name: str, value: Any, convert: Callable[[Any], Any], wanted: str) -> Any:
    """A scalar from NumPy or torch as a Python one. `float` would also take text, and both would take a bool."""
    try:
        if not isinstance(value, (bool, str, bytes)):
            return convert(value)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise TypeError(f"{name} must be {wanted}, got {value!r}") from error
    raise TypeError(f"{name} must be {wanted}, got {value!r}")


def number(name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf) -> float:
    if type(value) is not float:
        value = _converted(name, value, float, "a number")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be a number in {lowest:g}..{highest:g}, got {value}")
    return value  # type: ignore[no-any-return]


def count(name: str, value: Any, lowest: int = 0) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        value = _converted(name, value, operator.index, "an integer")
    if not lowest <= value <= LARGEST_COUNT:
        raise ValueError(f"{name} must be at least {lowest} and fit 64 bits, got {value}")
    return value  # type: ignore[no-any-return]


def variance_pair(variances: Any) -> tuple[float, float]:
    is_list = isinstance(variances, (tuple, list, Sequence)) or getattr(variances, "ndim", None) == 1
    if not is_list or len(variances) != 2:
        raise TypeError(f"variances must be a pair of numbers, got {variances!r}")
    centre, size = number("variances", variances[0]), number("variances", variances[1])
    if not (0 < centre < math.inf and 0 < size < math.inf):
        raise ValueError(f"variances must be finite and above 0, got {variances!r}")
    return centre, size
