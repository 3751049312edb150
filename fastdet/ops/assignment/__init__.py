"""One-to-one matching at the least total cost, and DETR's matcher on top of it."""

import sys
from typing import Any, Literal

import torch
from torch import Tensor

from fastdet.ops.core.checks import (
    LABELS,
    box_shape,
    cast,
    check_beside,
    check_truths,
    compute_dtype,
    number,
    shape_of,
    shape_with,
    storage_dtype,
    wrong_shape,
)
from fastdet.ops.core.dispatch import Operator
from fastdet.ops.core.labels import check_label_range
from fastdet.ops.core.vmap import Batched

__all__ = ["linear_assignment", "match_queries"]


def _prepare_assignment(cost: Tensor, counts: Tensor | None) -> tuple[Tensor, Tensor | None]:
    shape = shape_with("cost", cost, ("B", "N", "M"))
    if counts is not None:
        check_beside("counts", counts, (shape[0],), cost, LABELS)
    return cost, counts


def _prepare_matching(
    logits: Tensor,
    predicted: Tensor,
    boxes: Tensor,
    labels: Tensor,
    centred: bool,
    focal: bool,
    class_weight: float,
    l1_weight: float,
    giou_weight: float,
    alpha: float,
    gamma: float,
) -> tuple[Any, ...]:
    shape, queries = shape_of("logits", logits), box_shape("predicted", predicted, ("...", "B", "Q"))
    if len(shape) != len(queries):
        raise wrong_shape("logits", shape, *queries[:-1], "C")
    check_beside("predicted", predicted, (*shape[:-1], 4), logits)
    check_truths(boxes, labels, logits, batch=shape[-3])
    dtype, largest = compute_dtype(logits, predicted, boxes), sys.float_info.max
    return (
        cast(logits, storage_dtype(dtype, logits)),
        cast(predicted, dtype),
        cast(boxes, dtype),
        labels,
        centred,
        focal,
        number("class_weight", class_weight, 0, largest),
        number("l1_weight", l1_weight, 0, largest),
        number("giou_weight", giou_weight, 0, largest),
        number("alpha", alpha, 0, 1),
        number("gamma", gamma, 0, largest),
    )


_linear_assignment = Operator(
    __name__,
    "linear_assignment(Tensor cost, Tensor? counts) -> Tensor",
    _prepare_assignment,
    fake=lambda cost, counts: cost.new_empty((cost.shape[0], cost.shape[2]), dtype=torch.int64),
    batched=Batched(("cost", "counts")),
)
_match_queries = Operator(
    __name__,
    "match_queries(Tensor logits, Tensor predicted, Tensor boxes, Tensor labels, bool centred, bool focal, "
    "float class_weight, float l1_weight, float giou_weight, float alpha, float gamma) -> Tensor",
    _prepare_matching,
    fake=lambda logits, predicted, boxes, labels, *settings: labels.new_empty((*logits.shape[:-2], labels.shape[1])),
)


def linear_assignment(cost: Tensor, counts: Tensor | None = None) -> Tensor:
    """Pairs rows with columns, one to one, at the least total cost (Crouse 2016, doi:10.1109/TAES.2016.140952).

    Every row or column of the smaller side gets a partner. Entries that are not finite, -inf too, or beyond 1e280 in
    size are a last resort: as few as possible are used, and the other pairs have the least total that this allows.

    Every backend picks the same one among equally cheap pairings. The columns, or the rows if they are fewer, join in
    order, each by the cheapest chain of swaps in float64. Ties go to a free partner, and then to the lower index.
    SciPy may pick another pairing of the same cost.

    Args:
        cost: `[B,N,M]`.
        counts: int64 `[B]`. Only the columns below a problem's count take part. By default all do.

    Returns:
        int64 `[B,M]`, with each column's row, or -1.

    >>> cost = torch.tensor([[[1.0, 2, 0], [3, 9, 0], [7, torch.nan, 0]]])
    >>> linear_assignment(cost, counts=torch.tensor([2]))
    tensor([[ 1,  0, -1]])
    """
    rows: Tensor = _linear_assignment.call(cost, counts)
    return rows


def match_queries(
    logits: Tensor,
    predicted: Tensor,
    boxes: Tensor,
    labels: Tensor,
    *,
    fmt: Literal["xyxy", "cxcywh"] = "xyxy",
    class_cost: Literal["focal", "softmax"] = "focal",
    class_weight: float = 2.0,
    l1_weight: float = 5.0,
    giou_weight: float = 2.0,
    alpha: float = 0.25,
    gamma: float = 2.0,
) -> Tensor:
    """DETR's matcher (Carion et al. 2020, arXiv:2005.12872): which query learns each truth.

    It is `linear_assignment` of `class_weight * class cost + l1_weight * L1 - giou_weight * GIoU`, for each image and
    each index of the leading dimensions. L1 is summed over `cx, cy, w, h`, whatever the format. Every truth that is
    not padding gets a query, even an empty or inverted one, unless there are too few. A pair whose cost is not finite
    is a last resort, so a diverged network shows in the loss.

    Backends agree on the costs to rounding, so they may differ between matchings of nearly equal cost, as when a truth
    is listed twice.

    Args:
        logits: `[...,B,Q,C]`. The leading dimensions are for decoder layers, or groups of queries.
        predicted: `[...,B,Q,4]`. The default weights suit an image that spans 0..1.
        boxes: `[B,G,4]`.
        labels: int64 `[B,G]`, with -1 for padding.
        fmt: Of both `predicted` and `boxes`. DETR's own are `"cxcywh"`.
        class_cost: `"softmax"` is minus the probability of the truth's class, among all C columns, so DETR's
            column for "no object" stays in. `"focal"`, with p that class's sigmoid, is
            `(1 - alpha) p^gamma log(1 - p + 1e-8) - alpha (1 - p)^gamma log(p + 1e-8)`.
        class_weight: At least 0, as are the other two weights. DETR has 1.
        l1_weight: Of the L1 distance.
        giou_weight: Of the generalized IoU.
        alpha: Of the focal cost, in 0..1.
        gamma: Of the focal cost, at least 0.

    Returns:
        int64 `[...,B,G]`, with each truth's query, or -1.

    Raises:
        ValueError: For a label outside `-1..C - 1`, in eager mode on the CPU. Elsewhere its truth is a last resort.

    >>> predicted = torch.tensor([[[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.4, 0.4], [0.7, 0.7, 0.4, 0.4]]])
    >>> logits = torch.tensor([[[0.0, 0], [3, -3], [-3, 3]]])
    >>> boxes = torch.tensor([[[0.7, 0.7, 0.3, 0.3], [0, 0, 0, 0], [0.2, 0.2, 0.1, 0.1]]])
    >>> match_queries(logits, predicted, boxes, torch.tensor([[1, -1, 0]]), fmt="cxcywh", class_weight=1)
    tensor([[ 2, -1,  0]])
    """
    if fmt not in ("xyxy", "cxcywh"):
        raise ValueError(f"fmt must be 'xyxy' or 'cxcywh', got {fmt!r}")
    if class_cost not in ("focal", "softmax"):
        raise ValueError(f"class_cost must be 'focal' or 'softmax', got {class_cost!r}")
    settings = fmt == "cxcywh", class_cost == "focal", class_weight, l1_weight, giou_weight, alpha, gamma
    queries: Tensor = _match_queries.call(logits, predicted, boxes, labels, *settings)
    check_label_range(labels, logits.shape[-1])
    return queries
