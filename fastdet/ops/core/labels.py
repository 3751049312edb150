"""The one check that reads a tensor's values."""

from torch import Tensor

from fastdet.ops.core.tracing import has_values


def check_label_range(labels: Tensor, num_classes: int) -> None:
    """Raise for a bad label where that needs no wait for a device. Elsewhere the kernels turn their result NaN."""
    if not has_values(labels) or not labels.is_cpu or labels.numel() == 0:
        return
    extremes = labels.aminmax()
    lowest, highest = extremes.min.item(), extremes.max.item()
    if lowest < -1 or highest >= num_classes:
        raise ValueError(
            f"labels must be in 0..{num_classes - 1} for {num_classes} classes, or -1 for padding, "
            f"got {lowest if lowest < -1 else highest}"
        )
