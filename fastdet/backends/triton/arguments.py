"""Checks that keep raw `torch.ops` calls inside their memory. Users get their errors from `fastdet.ops`."""

import torch
from torch import Tensor

from fastdet.backends.triton.launch import MAX_COUNT

COMPUTE_TYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}


def compute_type(tensor: Tensor) -> torch.dtype:
    if tensor.dtype not in COMPUTE_TYPES:
        raise ValueError(f"expected a floating-point tensor, got {tensor.dtype}")
    return COMPUTE_TYPES[tensor.dtype]


def require(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, beside: Tensor) -> None:
    if tensor.shape != shape or tensor.dtype is not dtype or tensor.get_device() != beside.get_device():
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on {beside.device}, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )


def check_count(what: str, count: int, least: int = 0) -> None:
    if not least <= count <= MAX_COUNT:
        raise ValueError(f"the triton backend takes at least {least} and at most {MAX_COUNT} {what}, got {count}")


def check_truths(boxes: Tensor, labels: Tensor, batch: int, like: Tensor) -> int:
    """Returns the number of truths per image."""
    count = labels.shape[1]
    require("boxes", boxes, (batch, count, 4), compute_type(like), like)
    require("labels", labels, (batch, count), torch.int64, like)
    check_count("truths", batch * count)
    return count


def check_priors(priors: Tensor, count: int, like: Tensor) -> None:
    require("priors", priors, (count, 4), compute_type(like), like)
    check_count("priors", count)


def check_ssd_outputs(offsets: Tensor, logits: Tensor, priors: Tensor) -> tuple[int, int, int]:
    """Returns the shape of the logits."""
    batch, prior_count, columns = logits.shape
    require("offsets", offsets, (batch, prior_count, 4), logits.dtype, logits)
    check_priors(priors, prior_count, logits)
    check_count("logits per prior", columns, 1)
    return batch, prior_count, columns
