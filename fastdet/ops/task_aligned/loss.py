"""The loss of an anchor-free head with task-aligned assignment."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.ops.core.autograd import Gradient, no_second_derivative
from fastdet.ops.core.checks import (
    LABELS,
    cast,
    check_beside,
    check_truths,
    compute_dtype,
    number,
    shape_with,
    storage_dtype,
    wrong_shape,
)
from fastdet.ops.core.dispatch import Operator, make_exportable
from fastdet.ops.core.labels import check_label_range
from fastdet.ops.task_aligned.assignment import FAMILY, LEAST_SETTING, MOST_SETTING, RULE, check_rule


class TaskAlignedTerms(NamedTuple):
    """The scalars that `task_aligned_loss` returns, not yet weighted."""

    box: Tensor
    classification: Tensor
    distance: Tensor


make_exportable(TaskAlignedTerms)


def _prepare_inputs(
    distances: Tensor,
    logits: Tensor,
    points: Tensor,
    strides: Tensor,
    boxes: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    image_height: float,
    image_width: float,
) -> tuple[Any, ...]:
    batch, count, classes = shape_with("logits", logits, ("B", "A", "num_classes"))
    columns = shape_with("distances", distances, ("B", "A", "4 * bins"))[2]
    if columns == 0 or columns % 4:
        raise wrong_shape("distances", distances.shape, batch, count, "4 * bins")
    check_beside("distances", distances, (batch, count, columns), logits)
    check_beside("points", points, (count, 2), logits)
    check_beside("strides", strides, (count,), logits)
    check_truths(boxes, labels, logits, batch)
    floats = [distances, logits, points, strides, boxes]
    if class_weights is not None:
        check_beside("class_weights", class_weights, (classes,), logits)
        floats.append(class_weights)
    dtype = compute_dtype(*floats)
    storage = storage_dtype(dtype, logits, distances)
    return (
        cast(distances, storage),
        cast(logits, storage),
        cast(points, dtype),
        cast(strides, dtype),
        cast(boxes, dtype),
        labels,
        None if class_weights is None else cast(class_weights, dtype),
        number("image_height", image_height, 0, MOST_SETTING),
        number("image_width", image_width, 0, MOST_SETTING),
    )


def _prepare(
    distances: Tensor,
    logits: Tensor,
    points: Tensor,
    strides: Tensor,
    boxes: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    image_height: float,
    image_width: float,
    *rule: Any,
) -> tuple[Any, ...]:
    tensors = distances, logits, points, strides, boxes, labels, class_weights
    return *_prepare_inputs(*tensors, image_height, image_width), *check_rule(*rule)


def _prepare_backward(
    box: Tensor,
    classification: Tensor,
    distance: Tensor,
    matches: Tensor,
    targets: Tensor,
    normalizer: Tensor,
    *inputs: Any,
) -> tuple[Any, ...]:
    _, logits, points, *_ = inputs = _prepare_inputs(*inputs)
    check_beside("matches", matches, logits.shape[:2], logits, LABELS)
    check_beside("targets", targets, logits.shape[:2], logits, (points.dtype,))
    for scalar in (box, classification, distance, normalizer):
        check_beside("each term's gradient and the normalizer", scalar, (), logits, (points.dtype,))
    return box, classification, distance, matches, targets, normalizer, *inputs


def _fake(distances: Tensor, logits: Tensor, points: Tensor, *_: Any) -> tuple[Tensor, ...]:
    box, classification, distance, normalizer = (points.new_empty(()) for _ in range(4))
    matches, targets = points.new_empty(logits.shape[:2], dtype=torch.int64), points.new_empty(logits.shape[:2])
    return box, classification, distance, matches, targets, normalizer


def _fake_backward(
    box: Tensor,
    classification: Tensor,
    distance: Tensor,
    matches: Tensor,
    targets: Tensor,
    normalizer: Tensor,
    distances: Tensor,
    logits: Tensor,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    return distances.new_empty(distances.shape), logits.new_empty(logits.shape)


def _backward(box: Tensor, classification: Tensor, distance: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *arguments_of_loss, matches, targets, normalizer = arguments
    inputs = arguments_of_loss[: len(_INPUTS)]
    saved = matches, targets, normalizer
    return tuple(_task_aligned_loss_backward.call_prepared(box, classification, distance, *saved, *inputs))


# An image size of 0 leaves L1 errors in strides.
_INPUTS = (
    *("Tensor distances", "Tensor logits", "Tensor points", "Tensor strides", "Tensor boxes", "Tensor labels"),
    *("Tensor? class_weights", "float image_height", "float image_width"),
)
_SAVED = "Tensor matches, Tensor targets, Tensor normalizer"
_task_aligned_loss = Operator(
    FAMILY,
    f"task_aligned_loss({', '.join(_INPUTS)}, {RULE})"
    f" -> (Tensor box, Tensor classification, Tensor distance, {_SAVED})",
    _prepare,
    _fake,
    Gradient(_backward, arguments=2, saved_results=3),
)
_task_aligned_loss_backward = Operator(
    FAMILY,
    "task_aligned_loss_backward(Tensor box_gradient, Tensor classification_gradient, Tensor distance_gradient,"
    f" {_SAVED}, {', '.join(_INPUTS)}) -> (Tensor, Tensor)",
    _prepare_backward,
    _fake_backward,
    no_second_derivative(arguments=8),
)


def _height_and_width(image_size: Sequence[float] | None) -> tuple[float, float]:
    if image_size is None:
        return 0.0, 0.0
    try:
        height, width = image_size
    except (TypeError, ValueError) as error:
        raise TypeError(f"image_size must be a height and a width, got {image_size!r}") from error
    limits = LEAST_SETTING, MOST_SETTING
    return number("image_size", height, *limits), number("image_size", width, *limits)


def task_aligned_loss(
    distances: Tensor,
    logits: Tensor,
    points: Tensor,
    strides: Tensor,
    boxes: Tensor,
    labels: Tensor,
    *,
    class_weights: Tensor | None = None,
    image_size: Sequence[float] | None = None,
    top_k: int = 10,
    second_top_k: int | None = None,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_side: float = 16.0,
    enlarge_below: float | None = None,
    eps: float = 1e-9,
) -> TaskAlignedTerms:
    """The loss of YOLOv8, YOLO11 and YOLO26, from the raw outputs of an anchor-free head.

    A point predicts its distances, in strides, to a box's left, top, right and bottom. With several bins, a distance is
    the mean of `0..bins - 1` under the softmax of its logits (Li et al. 2020, arXiv:2006.04388). With one, it is the
    output itself. `assign_task_aligned` (Feng et al. 2021, arXiv:2108.07755) gets those boxes and the sigmoid scores.

    Gradients reach `distances` and `logits` only. The targets, and the alpha of CIoU, are constants. Pass
    channels-first outputs as `output.mT`: they are not copied. The defaults give the values and gradients of
    Ultralytics 8.4.190, before its gains and its factor of the batch size.

    Args:
        distances: `[B,A,4*bins]`, one side after another.
        logits: `[B,A,num_classes]`.
        points: `[A,2]`, as `x, y` in the unit of the boxes.
        strides: Each point's stride, `[A]`, in the same unit.
        boxes: The truths, `[B,G,4]`.
        labels: int64 `[B,G]`, with -1 for padding.
        class_weights: `[num_classes]`, a factor on each class's cross-entropy at every point.
        image_size: The height and width. With one bin, errors are then fractions of these, as in YOLO26, and otherwise
            in strides. It has no effect with several bins.
        top_k: As in `assign_task_aligned`, and so are the rest.
        second_top_k: 1 for the one-to-one head of YOLO26, whose `top_k` is 7.
        alpha: The exponent of the score.
        beta: The exponent of the overlap.
        min_side: To which short sides grow, for finding candidates. The default is for pixels.
        enlarge_below: If given, only sides shorter than this grow.
        eps: Added to the divisor of the targets.

    Returns:
        Three sums, each divided by `max(sum of the batch's targets, 1)`. YOLO weights them by 7.5, 0.5 and 1.5.

        - `box`: `1 - CIoU` of each positive, measured in strides, times its target.
        - `classification`: binary cross-entropy of every point and class. A positive should give its truth's class
          its target, and every other score should be 0.
        - `distance`: each positive's mean over its four sides, times its target. With several bins a side has the
          distribution focal loss: its true distance, clamped to `0..bins - 1.01`, is shared between the two nearest
          bins for a cross-entropy. With one bin it has the absolute error.

    Raises:
        ValueError: For a label outside `-1..num_classes - 1`, in eager mode on the CPU. Elsewhere the loss turns NaN.

    >>> points, strides, boxes = torch.tensor([[8.0, 8]]), torch.tensor([8.0]), torch.tensor([[[0.0, 0, 16, 16]]])
    >>> task_aligned_loss(torch.full((1, 1, 4), 2.0), torch.zeros(1, 1, 1), points, strides, boxes, torch.tensor([[0]]))
    TaskAlignedTerms(box=tensor(0.1875), classification=tensor(0.6931), distance=tensor(0.2500))
    """
    rule = top_k, second_top_k, alpha, beta, min_side, min_side if enlarge_below is None else enlarge_below, eps
    tensors = distances, logits, points, strides, boxes, labels, class_weights
    terms = _task_aligned_loss.call(*tensors, *_height_and_width(image_size), *rule)
    check_label_range(labels, logits.shape[2])
    return TaskAlignedTerms(terms[0], terms[1], terms[2])
