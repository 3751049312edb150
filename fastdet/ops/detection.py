"""From a detector's outputs to each image's best boxes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.ops._checks import (
    check_beside,
    compute_dtype,
    constant,
    count,
    number,
    shape_of,
    ssd_inputs,
    variance_pair,
    wrong_shape,
)
from fastdet.ops._dispatch import define, make_exportable
from fastdet.ops.yolo import check_grid


class Detections(NamedTuple):
    """Each image's detections by falling score, padded to K = `max_detections` with 0, or -1 in labels and indices."""

    boxes: Tensor  # [B,K,4]
    scores: Tensor  # [B,K]
    labels: Tensor  # [B,K]
    indices: Tensor  # [B,K], the row of the input that each came from
    counts: Tensor  # [B]

    def to_dicts(self) -> list[dict[str, Tensor]]:
        """One dict of `boxes`, `scores` and `labels` per image, without padding, as torchvision's models return."""
        return [
            {"boxes": boxes[:found], "scores": scores[:found], "labels": labels[:found]}
            for boxes, scores, labels, found in zip(
                self.boxes, self.scores, self.labels, self.counts.tolist(), strict=True
            )
        ]


make_exportable(Detections)


def _fake(first: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    shape = (first.shape[0], arguments[-2])
    floats = [first.new_empty(size, dtype=compute_dtype(first)) for size in ((*shape, 4), shape)]
    return *floats, *[first.new_empty(size, dtype=torch.int64) for size in (shape, shape, shape[:1])]


def _define(name: str, inputs: str) -> Any:
    return define(
        f"{name}({inputs}, float score_threshold, float iou_threshold, int? top_k, int max_detections,"
        " bool class_agnostic) -> (Tensor boxes, Tensor scores, Tensor labels, Tensor indices, Tensor counts)",
        _fake,
    )


_multiclass_nms = _define("multiclass_nms", "Tensor boxes, Tensor scores")
_ssd_detect = _define(
    "ssd_detect", "Tensor offsets, Tensor logits, Tensor priors, float centre_variance, float size_variance"
)
_yolo_detect = _define("yolo_detect", "Tensor predictions, int num_classes")


def _options(
    score_threshold: float, iou_threshold: float, top_k: int | None, max_detections: int, class_agnostic: bool
) -> tuple[float, float, int | None, int, bool]:
    return (
        number("score_threshold", score_threshold),
        number("iou_threshold", iou_threshold, 0, 1),
        None if top_k is None else count("top_k", top_k),
        count("max_detections", max_detections),
        bool(class_agnostic),
    )


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float = 0.01,
    iou_threshold: float = 0.45,
    top_k: int | None = None,
    max_detections: int = 200,
    class_agnostic: bool = False,
) -> Detections:
    """Each image's best `max_detections` from `boxes [B,N,4]` and `scores [B,N,C]`, after `nms` within each class.

    Candidates are the row-class pairs that score strictly above `score_threshold`, ordered by falling score, then row,
    then class. `top_k` first cuts each class to its best candidates, which can lose objects in a crowd. With
    `class_agnostic`, all classes suppress one another.

    >>> found = multiclass_nms(torch.tensor([[[0.0, 0, 9, 9]] * 2]), torch.tensor([[[0.9, 0.0], [0.8, 0.7]]]))
    >>> found.to_dicts()[0]["scores"]
    tensor([0.9000, 0.7000])
    """
    shape = shape_of("scores", scores)
    if len(shape) != 3:
        raise wrong_shape("scores", shape, "B", "N", "C")
    check_beside("boxes", boxes, (shape[0], shape[1], 4), scores)
    options = _options(score_threshold, iou_threshold, top_k, max_detections, class_agnostic)
    dtype = compute_dtype(boxes, scores)
    storage = scores.dtype if dtype is torch.float32 else dtype
    return Detections(*_multiclass_nms(constant(boxes, dtype), constant(scores, storage), *options))


def ssd_detect(
    offsets: Tensor,
    logits: Tensor,
    priors: Tensor,
    *,
    variances: tuple[float, float] = (0.1, 0.2),
    score_threshold: float = 0.01,
    iou_threshold: float = 0.45,
    top_k: int | None = None,
    max_detections: int = 200,
    class_agnostic: bool = False,
) -> Detections:
    """Softmax, `decode_boxes` and `multiclass_nms` in one, for `offsets [B,P,4]` and `logits [B,P,num_classes+1]`.

    Column 0 of the logits is the background. It is never detected, and labels start at 0 for column 1.

    >>> found = ssd_detect(torch.zeros(1, 1, 4), torch.zeros(1, 1, 2), torch.tensor([[5.0, 5, 10, 10]]))
    >>> found.to_dicts()
    [{'boxes': tensor([[ 0.,  0., 10., 10.]]), 'scores': tensor([0.5000]), 'labels': tensor([0])}]
    """
    inputs = [constant(tensor, tensor.dtype) for tensor in ssd_inputs(offsets, logits, priors, priors)]
    options = _options(score_threshold, iou_threshold, top_k, max_detections, class_agnostic)
    return Detections(*_ssd_detect(*inputs, *variance_pair(variances), *options))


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
    """`multiclass_nms` on the boxes of a YOLOv1 grid, laid out as for `yolo_loss`, in image fractions.

    A score is the box's confidence times the cell's class value, each clamped to 0..1. A box's row is
    `(y cell * S + x cell) * boxes_per_cell + slot`.

    >>> yolo_detect(torch.tensor([[[[1.0, 0.5, 0.5, 0.5, 1.0, 1.0]]]]), num_classes=1).to_dicts()
    [{'boxes': tensor([[0., 0., 1., 1.]]), 'scores': tensor([0.5000]), 'labels': tensor([0])}]
    """
    classes = check_grid(predictions, num_classes)
    options = _options(score_threshold, iou_threshold, top_k, max_detections, class_agnostic)
    return Detections(*_yolo_detect(constant(predictions, compute_dtype(predictions)), classes, *options))
