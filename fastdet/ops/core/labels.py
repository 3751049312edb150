"""The one check that reads tensors' values."""

import math

from torch import Tensor

from fastdet.ops.core.tracing import has_values


def check_label_range(
    labels: Tensor, num_classes: int, name: str = "labels", lowest: int = -1, codes: str = "or -1 for padding"
) -> None:
    """Raise for a bad label where that needs no wait for a device. Each operator says what happens elsewhere."""
    if not has_values(labels) or not labels.is_cpu or labels.numel() == 0:
        return
    extremes = labels.aminmax()
    least, most = extremes.min.item(), extremes.max.item()
    if least < lowest or most >= num_classes:
        got = least if least < lowest else most
        raise ValueError(f"{name} must be in 0..{num_classes - 1} for {num_classes} classes, {codes}, got {got}")


def may_be_nan(scalar: Tensor) -> bool:
    return not has_values(scalar) or not scalar.is_cpu or math.isnan(scalar.item())
