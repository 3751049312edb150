"""YOLOv1's grid targets, loss and detection (Redmon et al. 2016, arXiv:1506.02640)."""

import sys
from typing import Any, NamedTuple

from torch import Tensor

from fastdet.ops.core.autograd import Gradient, no_second_derivative
from fastdet.ops.core.checks import (
    check_beside,
    check_size,
    check_truths,
    in_compute_dtype,
    integer,
    number,
    promote,
    shape_of,
    wrong_shape,
)
from fastdet.ops.core.dispatch import Operator, make_exportable
from fastdet.ops.core.labels import check_label_range
from fastdet.ops.core.vmap import Batched
from fastdet.ops.detection import Detections, detection_operator, prepare_options
from fastdet.ops.yolo.reference import BOX_SLOTS

__all__ = ["YoloTerms", "yolo_detect", "yolo_loss", "yolo_targets"]


class YoloTerms(NamedTuple):
    """The scalars that `yolo_loss` returns. YOLOv1's loss is their sum."""

    localization: Tensor
    object: Tensor
    no_object: Tensor
    classification: Tensor


make_exportable(YoloTerms)


def _check_grid(predictions: Tensor, num_classes: int) -> int:
    """Check that the predictions are a square grid of cells for this many classes, and return that number."""
    shape, classes = shape_of("predictions", predictions), integer("num_classes", num_classes)
    if len(shape) != 4 or shape[1] != shape[2] or shape[3] <= classes or (shape[3] - classes) % BOX_SLOTS:
        raise wrong_shape("predictions", shape, "B", "S", "S", f"num_classes ({classes}) + 5 * boxes_per_cell")
    return classes


def _prepare_targets(
    boxes: Tensor, labels: Tensor, num_classes: int, grid_size: int, boxes_per_cell: int
) -> tuple[Any, ...]:
    check_truths(boxes, labels, boxes)
    classes, size = integer("num_classes", num_classes), integer("grid_size", grid_size)
    per_cell = integer("boxes_per_cell", boxes_per_cell, 1)
    check_size("the grid", size * size, "cells")
    check_size("a cell", classes + BOX_SLOTS * per_cell, "slots")
    return in_compute_dtype(boxes), labels, classes, size, per_cell


def _fake_targets(boxes: Tensor, labels: Tensor, num_classes: int, grid_size: int, boxes_per_cell: int) -> Tensor:
    return boxes.new_empty((boxes.shape[0], grid_size, grid_size, num_classes + BOX_SLOTS * boxes_per_cell))


def _evenly_spaced(grid: Tensor) -> Tensor:
    """Kernels step through the cells with one stride. A grid that has none is copied here, once for both passes."""
    return grid if grid.is_contiguous() or grid.stride(1) == grid.shape[2] * grid.stride(2) else grid.contiguous()


def _prepare_loss(
    predictions: Tensor, targets: Tensor, num_classes: int, coord_weight: float, noobj_weight: float
) -> tuple[Any, ...]:
    classes = _check_grid(predictions, num_classes)
    check_beside("targets", targets, predictions.shape, predictions)
    coord = number("coord_weight", coord_weight, 0, sys.float_info.max)
    noobj = number("noobj_weight", noobj_weight, 0, sys.float_info.max)
    predictions, targets = promote(predictions, targets)
    return _evenly_spaced(predictions), _evenly_spaced(targets), classes, coord, noobj


def _prepare_backward(
    localization: Tensor, object: Tensor, no_object: Tensor, classification: Tensor, *inputs: Any
) -> tuple[Any, ...]:
    gradients = localization, object, no_object, classification
    predictions, *others = _prepare_loss(*inputs)
    for gradient in gradients:
        check_beside("each term's gradient", gradient, (), predictions, (predictions.dtype,))
    return *gradients, predictions, *others


def _fake_backward(
    localization: Tensor, object: Tensor, no_object: Tensor, classification: Tensor, predictions: Tensor, *_: Any
) -> Tensor:
    return predictions.new_empty(predictions.shape)


def _prepare_detection(predictions: Tensor, num_classes: int, *options: Any) -> tuple[Any, ...]:
    classes = _check_grid(predictions, num_classes)
    _, size, _, slots = predictions.shape
    rows = size * size * ((slots - classes) // BOX_SLOTS)
    check_size("predictions", rows * (classes or 1), "scores in an image")
    return in_compute_dtype(predictions), classes, *prepare_options(*options)


_yolo_targets = Operator(
    __name__,
    "yolo_targets(Tensor boxes, Tensor labels, int num_classes, int grid_size, int boxes_per_cell) -> Tensor",
    _prepare_targets,
    _fake_targets,
    batched=Batched(("boxes", "labels")),
)
_INPUTS = "Tensor predictions, Tensor targets, int num_classes, float coord_weight, float noobj_weight"
_TERMS = ", ".join(f"Tensor {term}" for term in YoloTerms._fields)
_yolo_loss = Operator(
    __name__,
    f"yolo_loss({_INPUTS}) -> ({_TERMS})",
    _prepare_loss,
    fake=lambda predictions, *_: tuple(predictions.new_empty(()) for _ in YoloTerms._fields),
    gradient=Gradient(lambda *arguments: (_yolo_loss_backward.call_prepared(*arguments),), arguments=1),
)
_yolo_loss_backward: Operator = Operator(
    __name__,
    f"yolo_loss_backward({_TERMS}, {_INPUTS}) -> Tensor",
    _prepare_backward,
    _fake_backward,
    no_second_derivative(arguments=5),
)
_yolo_detect = detection_operator(
    __name__, "yolo_detect", "Tensor predictions, int num_classes", _prepare_detection, batched=("predictions",)
)


def yolo_targets(
    boxes: Tensor, labels: Tensor, num_classes: int, grid_size: int = 7, boxes_per_cell: int = 2
) -> Tensor:
    """The grid that YOLOv1 learns (Redmon et al. 2016, arXiv:1506.02640).

    A truth's cell is `floor(centre * S)`, capped at `S - 1`. The first truth listed in a cell owns it.

    Args:
        boxes: `[B,G,4]`, in 0..1. Truths that are empty, inverted, not finite or centred outside 0..1 are ignored.
        labels: int64 `[B,G]`, with -1 for padding.
        num_classes: C.
        grid_size: S.
        boxes_per_cell: How many boxes each cell predicts.

    Returns:
        `[B,S,S,C+5*boxes_per_cell]`, indexed `[image, y cell, x cell]`. A cell holds a one-hot class, then
        `1, x, y, w, h` for each box: the centre's offset within the cell, and the size in cells.

    Raises:
        ValueError: For a label outside `-1..num_classes - 1`, in eager mode on the CPU. Elsewhere its grid turns NaN.

    >>> yolo_targets(torch.tensor([[[0.5, 0.0, 1.0, 0.25]]]), torch.tensor([[1]]), 2, 2, 1)[0, 0, 1]
    tensor([0.0000, 1.0000, 1.0000, 0.5000, 0.2500, 1.0000, 0.5000])
    """
    targets: Tensor = _yolo_targets.call(boxes, labels, num_classes, grid_size, boxes_per_cell)
    check_label_range(labels, num_classes)
    return targets


def yolo_loss(
    predictions: Tensor, targets: Tensor, num_classes: int, *, coord_weight: float = 5.0, noobj_weight: float = 0.5
) -> YoloTerms:
    """YOLOv1's loss (Redmon et al. 2016, arXiv:1506.02640). Gradients reach `predictions` only.

    In an object cell the box with the highest IoU is responsible (ties: the first; if all are 0, the least squared
    error). It learns the truth, and that IoU, held constant, as its confidence. Every other box learns confidence 0.
    Classes count in object cells only.

    Args:
        predictions: Laid out as the targets, but their `w, h` slots are square roots of image fractions.
        targets: From `yolo_targets`.
        num_classes: How many of a cell's slots are classes.
        coord_weight: Of the localization term.
        noobj_weight: Of the no-object term.

    Returns:
        The four weighted sums, each divided by the batch size.

    >>> yolo_loss(torch.ones(1, 1, 1, 6), torch.zeros(1, 1, 1, 6), num_classes=1).no_object
    tensor(0.5000)
    """
    return YoloTerms(*_yolo_loss.call(predictions, targets, num_classes, coord_weight, noobj_weight))


def yolo_detect(
    predictions: Tensor,
    num_classes: int,
    *,
    score_threshold: float = 0.01,
    iou_threshold: float = 0.45,
    top_k: int | None = None,
    max_detections: int = 200,
    class_agnostic: bool = False,
) -> Detections:
    """`multiclass_nms`, with its options of the same names, on the boxes of a YOLOv1 grid.

    A score is the box's confidence times the cell's class value, each clamped to 0..1.

    Args:
        predictions: As for `yolo_loss`.
        num_classes: How many of a cell's slots are classes.

    Returns:
        `Detections` in image fractions. A box's row is `(y cell * S + x cell) * boxes_per_cell + slot`.

    >>> yolo_detect(torch.tensor([[[[1.0, 0.5, 0.5, 0.5, 1.0, 1.0]]]]), num_classes=1).to_dicts()
    [{'boxes': tensor([[0., 0., 1., 1.]]), 'scores': tensor([0.5000]), 'labels': tensor([0])}]
    """
    options = score_threshold, iou_threshold, top_k, max_detections, bool(class_agnostic)
    return Detections(*_yolo_detect.call(predictions, num_classes, *options))
