"""YOLOv1's grid targets and loss."""

import sys
from typing import Any, NamedTuple

from torch import Tensor

from fastdet.backends.reference.yolo import BOX_SLOTS
from fastdet.ops._checks import (
    check_beside,
    check_label_range,
    check_truths,
    compute_dtype,
    constant,
    count,
    dense,
    number,
    shape_of,
    wrong_shape,
)
from fastdet.ops._dispatch import NO_DERIVATIVE, Gradient, define, make_exportable, save_inputs


class YoloTerms(NamedTuple):
    localization: Tensor
    object: Tensor
    no_object: Tensor
    classification: Tensor


make_exportable(YoloTerms)


def _fake_targets(boxes: Tensor, labels: Tensor, num_classes: int, grid_size: int, boxes_per_cell: int) -> Tensor:
    return boxes.new_empty((boxes.shape[0], grid_size, grid_size, num_classes + BOX_SLOTS * boxes_per_cell))


def _backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
    return _yolo_loss_backward(*gradients, *ctx.saved_tensors, *ctx.settings), None, None, None, None


_yolo_targets = define(
    "yolo_targets(Tensor boxes, Tensor labels, int num_classes, int grid_size, int boxes_per_cell) -> Tensor",
    _fake_targets,
)
_INPUTS = "Tensor predictions, Tensor targets, int num_classes, float coord_weight, float noobj_weight"
_TERMS = "Tensor localization, Tensor object, Tensor no_object, Tensor classification"
_yolo_loss = define(
    f"yolo_loss({_INPUTS}) -> ({_TERMS})",
    lambda predictions, *_: tuple(predictions.new_empty(()) for _ in YoloTerms._fields),
    Gradient(save_inputs, _backward),
)
_yolo_loss_backward = define(
    f"yolo_loss_backward({_TERMS}, {_INPUTS}) -> Tensor",
    lambda *arguments: arguments[4].new_empty(arguments[4].shape),
    NO_DERIVATIVE,
)


def check_grid(predictions: Tensor, num_classes: int) -> int:
    """Check that the predictions are a square grid of cells for this many classes, and return that number."""
    shape, classes = shape_of("predictions", predictions), count("num_classes", num_classes)
    if len(shape) != 4 or shape[1] != shape[2] or shape[3] <= classes or (shape[3] - classes) % BOX_SLOTS:
        raise wrong_shape("predictions", shape, "B", "S", "S", f"num_classes ({classes}) + 5 * boxes_per_cell")
    return classes


def yolo_targets(
    boxes: Tensor, labels: Tensor, num_classes: int, grid_size: int = 7, boxes_per_cell: int = 2
) -> Tensor:
    """The grid `[B,S,S,num_classes+5*boxes_per_cell]`, indexed `[image, y cell, x cell]`, for truths in 0..1.

    A cell holds a one-hot class, then `1, x, y, w, h` in every box slot: the centre's offset within the cell, and the
    size in cells. The first truth listed in a cell owns it. Truths that `match_priors` ignores, or whose centre is
    outside 0..1, are ignored.

    >>> yolo_targets(torch.tensor([[[0.5, 0.0, 1.0, 0.25]]]), torch.tensor([[1]]), 2, 2, 1)[0, 0, 1]
    tensor([0.0000, 1.0000, 1.0000, 0.5000, 0.2500, 1.0000, 0.5000])
    """
    check_truths(boxes, labels, boxes)
    sizes = count("num_classes", num_classes), count("grid_size", grid_size), count("boxes_per_cell", boxes_per_cell, 1)
    check_label_range(labels, sizes[0])
    targets: Tensor = _yolo_targets(constant(boxes, compute_dtype(boxes)), labels.contiguous(), *sizes)
    return targets


def yolo_loss(
    predictions: Tensor, targets: Tensor, num_classes: int, *, coord_weight: float = 5.0, noobj_weight: float = 0.5
) -> YoloTerms:
    """The four weighted terms of YOLOv1's loss against `yolo_targets`, each divided by the batch size.

    Predictions have the targets' layout, but their `w, h` slots are square roots of image fractions. In an object cell
    the box with the highest IoU is responsible (ties: the first; if all are 0, the least squared error), and learns
    that IoU, held constant, as its confidence. Every other box learns confidence 0. Gradients reach `predictions` only.

    >>> yolo_loss(torch.ones(1, 1, 1, 6), torch.zeros(1, 1, 1, 6), num_classes=1).no_object
    tensor(0.5000)
    """
    classes = check_grid(predictions, num_classes)
    check_beside("targets", targets, predictions.shape, predictions)
    coord = number("coord_weight", coord_weight, 0, sys.float_info.max)
    noobj = number("noobj_weight", noobj_weight, 0, sys.float_info.max)
    dtype = compute_dtype(predictions, targets)
    return YoloTerms(*_yolo_loss(dense(predictions, dtype), constant(targets, dtype), classes, coord, noobj))
