"""Task-aligned assignment."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.ops.core.checks import (
    cast,
    check_beside,
    check_truths,
    compute_dtype,
    integer,
    number,
    shape_with,
    storage_dtype,
)
from fastdet.ops.core.dispatch import Operator, make_exportable
from fastdet.ops.core.labels import check_label_range
from fastdet.ops.core.vmap import Batched

FAMILY = "fastdet.ops.task_aligned"
RULE = "int top_k, int? second_top_k, float alpha, float beta, float min_side, float enlarge_below, float eps"
# Settings stay finite, and eps above 0, when they are rounded to float32.
LEAST_SETTING, MOST_SETTING = 1e-30, 1e30


class Assignment(NamedTuple):
    """What `assign_task_aligned` returns."""

    matches: Tensor  #: int64 `[B,A]`, the column of each point's truth, or -1.
    targets: Tensor  #: `[B,A]`, the score that the point should give that truth's class, or 0.


make_exportable(Assignment)


def check_rule(
    top_k: int, second_top_k: int | None, alpha: float, beta: float, min_side: float, enlarge_below: float, eps: float
) -> tuple[Any, ...]:
    min_side = number("min_side", min_side, 0, MOST_SETTING)
    return (
        integer("top_k", top_k, 1),
        None if second_top_k is None else integer("second_top_k", second_top_k, 1),
        number("alpha", alpha, 0, MOST_SETTING),
        number("beta", beta, 0, MOST_SETTING),
        min_side,
        number("enlarge_below", enlarge_below, 0, min_side),
        number("eps", eps, LEAST_SETTING, MOST_SETTING),
    )


def _prepare(
    scores: Tensor, predicted: Tensor, points: Tensor, boxes: Tensor, labels: Tensor, *rule: Any
) -> tuple[Any, ...]:
    batch, count, _ = shape_with("scores", scores, ("B", "A", "num_classes"))
    check_beside("predicted", predicted, (batch, count, 4), scores)
    check_beside("points", points, (count, 2), scores)
    check_truths(boxes, labels, scores, batch)
    dtype = compute_dtype(scores, predicted, points, boxes)
    scores = cast(scores, storage_dtype(dtype, scores))
    return scores, cast(predicted, dtype), cast(points, dtype), cast(boxes, dtype), labels, *check_rule(*rule)


def _fake(scores: Tensor, predicted: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return predicted.new_empty(scores.shape[:2], dtype=torch.int64), predicted.new_empty(scores.shape[:2])


_assign_task_aligned = Operator(
    FAMILY,
    f"assign_task_aligned(Tensor scores, Tensor predicted, Tensor points, Tensor boxes, Tensor labels, {RULE})"
    " -> (Tensor matches, Tensor targets)",
    _prepare,
    _fake,
    batched=Batched(("scores", "predicted", "boxes", "labels")),
)


def assign_task_aligned(
    scores: Tensor,
    predicted: Tensor,
    points: Tensor,
    boxes: Tensor,
    labels: Tensor,
    *,
    top_k: int = 10,
    second_top_k: int | None = None,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_side: float = 16.0,
    enlarge_below: float | None = None,
    eps: float = 1e-9,
) -> Assignment:
    """Give each truth the points that predict it best (Feng et al. 2021, arXiv:2108.07755), as YOLOv8 and later do.

    1. A truth's candidates are the points strictly inside it. For this step alone, a side shorter than `min_side`
       grows to that about its centre. Padding, and empty, inverted and non-finite truths, have no candidates.
    2. A candidate's overlap is `u = max(CIoU(predicted, truth), 0)`, with 1e-7 added to CIoU's heights and divisors.
       Its metric is `t = score ** alpha * u ** beta`, with its score for the truth's class.
    3. Each truth picks its `top_k` candidates of highest `t` above 0.
    4. A point that several truths pick goes to the truth of highest `u` among all whose candidate it is, even to one
       that did not pick it. The others get no replacement.
    5. With `second_top_k`, each truth then keeps only that many of its points, by `t`.
    6. A point's target is `t * max(u) / (max(t) + eps)`, with the maxima over its truth's points.

    Ties go to the lower index. A candidate whose box is not finite, or whose score is not in 0..1, has the metric NaN.
    That ranks highest and turns its truth's targets NaN, so a diverged network shows. The results are constants.

    The defaults are those of Ultralytics 8.4.190, and its earlier rules are `min_side=0` and `enlarge_below=8`. It may
    also pick candidates whose `t` is 0, as its ties fall.

    Args:
        scores: Probabilities, `[B,A,num_classes]`. Pass a channels-first output as `output.mT`; it is not copied.
        predicted: Each point's box, `[B,A,4]`.
        points: `[A,2]`, as `x, y`. They need not form a grid, but work is quickest if neighbours are listed together.
        boxes: The truths, `[B,G,4]`.
        labels: int64 `[B,G]`, with -1 for padding.
        top_k: How many points a truth picks.
        second_top_k: 1 gives each truth at most one point, for a head that needs no NMS.
        alpha: The exponent of the score.
        beta: The exponent of the overlap.
        min_side: In the unit of the boxes. The default is for pixels, and is twice YOLO's finest stride. With 0, a
            truth that lies between the points gets none.
        enlarge_below: If given, only sides shorter than this grow to `min_side`.
        eps: Shrinks the targets of a truth whose best metric is below it.

    Returns:
        Each point's truth and target, as an `Assignment`.

    Raises:
        ValueError: For a label outside `-1..num_classes - 1`, in eager mode on the CPU. Elsewhere targets turn NaN.

    >>> points, scores = torch.tensor([[4.0, 4], [12, 4], [36, 4]]), torch.full((1, 3, 1), 0.5)
    >>> predicted = torch.tensor([[[0.0, 0, 20, 20], [1, 1, 19, 19], [0, 0, 20, 20]]])
    >>> assign_task_aligned(scores, predicted, points, torch.tensor([[[0.0, 0, 20, 20]]]), torch.tensor([[0]]), beta=1)
    Assignment(matches=tensor([[ 0,  0, -1]]), targets=tensor([[1.0000, 0.8100, 0.0000]]))
    """
    rule = top_k, second_top_k, alpha, beta, min_side, min_side if enlarge_below is None else enlarge_below, eps
    matches, targets = _assign_task_aligned.call(scores, predicted, points, boxes, labels, *rule)
    check_label_range(labels, scores.shape[2])
    return Assignment(matches, targets)
