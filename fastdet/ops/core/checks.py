"""Argument checks and limits. No kernel repeats them: every call to one, from any entry point, passes through here.

They run on every call, so the passing path is short. While torch compiles, sizes may be symbols. Those are let
through, to be checked when the program runs.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
NUMBERS = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
LABELS = (torch.int64,)
MASKS = (torch.bool,)
# Kernels count along a dimension with 32 bits, and need room to step past its end.
MAX_SIZE = 2**31 - 2**20
MAX_INTEGER = 2**63 - 1

Dtypes = tuple[torch.dtype, ...]


def wrong_type(name: str, tensor: object, dtypes: Dtypes = ()) -> TypeError:
    if isinstance(tensor, Tensor):
        return TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    return TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")


def wrong_shape(name: str, got: Sequence[int], *wanted: object) -> ValueError:
    return ValueError(f"{name} must have shape [{', '.join(map(str, wanted))}], got {list(got)}")


def check_size(name: str, size: int, what: str) -> None:
    if type(size) is int and size > MAX_SIZE:
        raise ValueError(f"{name} must have at most {MAX_SIZE:,} {what}, got {size:,}")


def shape_of(name: str, tensor: Tensor, dtypes: Dtypes = FLOATS) -> torch.Size:
    """The shape of an argument that must be a tensor of one of these dtypes."""
    if type(tensor) is not Tensor or tensor.dtype not in dtypes or not 0 < tensor.numel() <= MAX_SIZE:
        if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
            raise wrong_type(name, tensor, dtypes)
        for size in tensor.shape:
            check_size(name, size, "elements along a dimension")
    return tensor.shape


def shape_with(name: str, tensor: Tensor, axes: tuple[str, ...], dtypes: Dtypes = FLOATS) -> torch.Size:
    """The shape of an argument that must have these axes."""
    shape = shape_of(name, tensor, dtypes)
    if len(shape) != len(axes):
        raise wrong_shape(name, shape, *axes)
    return shape


def box_shape(name: str, boxes: Tensor, axes: tuple[str, ...], dtypes: Dtypes = FLOATS, columns: int = 4) -> torch.Size:
    """The shape of an array of boxes with these axes before its columns; a first axis of "..." stands for any."""
    shape = shape_of(name, boxes, dtypes)
    if (len(shape) < len(axes) if axes[0] == "..." else len(shape) != len(axes) + 1) or shape[-1] != columns:
        raise wrong_shape(name, shape, *axes, columns)
    return shape


def is_no_boxes(boxes: Tensor) -> bool:
    """Whether this is `torch.empty(0)`, which torchvision takes for `[0,4]`. Ask only once `box_shape` has failed."""
    return isinstance(boxes, Tensor) and boxes.shape == (0,)


def broadcast_boxes(boxes1: Tensor, boxes2: Tensor, own_axes: int) -> tuple[Tensor, Tensor]:
    """Both, expanded to one shape before their last `own_axes` axes."""
    shape1, shape2 = boxes1.shape, boxes2.shape
    leading1, leading2 = shape1[:-own_axes], shape2[:-own_axes]
    if any(a != b and a != 1 and b != 1 for a, b in zip(leading1[::-1], leading2[::-1], strict=False)):
        where = " before M" if own_axes == 2 else ""
        raise ValueError(f"boxes2's shape {list(shape2)} must broadcast with boxes1's {list(shape1)}{where}")
    leading = torch.broadcast_shapes(leading1, leading2)  # type: ignore[no-untyped-call]
    return boxes1.expand(*leading, *shape1[-own_axes:]), boxes2.expand(*leading, *shape2[-own_axes:])


def check_device(name: str, tensor: Tensor, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(f"{name} must be on {first.device} with the other arguments, got {tensor.device}")


def check_beside(name: str, tensor: Tensor, shape: tuple[int, ...], first: Tensor, dtypes: Dtypes = FLOATS) -> None:
    """Check an argument whose shape and device follow from another's."""
    if type(tensor) is Tensor and tensor.dtype in dtypes and tensor.shape == shape and tensor.device == first.device:
        return
    got = shape_of(name, tensor, dtypes)
    # Comparing a symbol gives another symbol, not True.
    if len(got) != len(shape) or any((size != wanted) is True for size, wanted in zip(got, shape, strict=True)):
        raise wrong_shape(name, got, *shape)
    check_device(name, tensor, first)


def check_truths(boxes: Tensor, labels: Tensor, first: Tensor, batch: int | None = None) -> None:
    images, truths, _ = box_shape("boxes", boxes, ("B", "G"))
    if batch is not None:
        check_beside("boxes", boxes, (batch, truths, 4), first)
    elif boxes is not first:
        check_device("boxes", boxes, first)
    check_beside("labels", labels, (images, truths), first, LABELS)
    check_size("boxes", images * truths, "truths in a batch")


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    for tensor in tensors:
        if tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32


def storage_dtype(dtype: torch.dtype, first: Tensor, *others: Tensor) -> torch.dtype:
    """In which kernels read a network's large outputs. A half dtype that they share stays, to spare a copy."""
    for other in others:
        if other.dtype is not first.dtype:
            return dtype
    return first.dtype if dtype is torch.float32 else dtype


def promote(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both in their compute dtype."""
    if (dtype := first.dtype) is second.dtype and (dtype is torch.float32 or dtype is torch.float64):
        return first, second
    dtype = compute_dtype(first, second)
    return first.to(dtype), second.to(dtype)


def in_compute_dtype(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float32 or tensor.dtype is torch.float64 else tensor.float()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _converted(name: str, value: Any, convert: Callable[[Any], Any], wanted: str) -> Any:
    """A scalar from NumPy or torch as a Python one. `float` would also take text, and both would take a bool."""
    if isinstance(value, Tensor) and torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise TypeError(
            f"{name} must be a Python number in a trace, which would keep this tensor's or size's first value for "
            "every input. If that is intended, convert it with int() or float()"
        )
    try:
        if not isinstance(value, (bool, str, bytes)):
            return convert(value)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise TypeError(f"{name} must be {wanted}, got {value!r}") from error
    raise TypeError(f"{name} must be {wanted}, got {value!r}")


def number(name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf) -> float:
    if type(value) is not float:
        small_integer = type(value) is int and -MAX_INTEGER <= value <= MAX_INTEGER
        value = float(value) if small_integer else _converted(name, value, float, "a number")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be a number in {lowest:g}..{highest:g}, got {value}")
    return value  # type: ignore[no-any-return]


def integer(name: str, value: Any, lowest: int = 0, highest: int = MAX_SIZE) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        value = _converted(name, value, operator.index, "an integer")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be an integer in {lowest:,}..{highest:,}, got {value}")
    return value  # type: ignore[no-any-return]
