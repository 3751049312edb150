"""From a detector's outputs to each image's best boxes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.ops.coding import check_variances, variance_pair
from fastdet.ops.core.checks import (
    MAX_INTEGER,
    cast,
    check_beside,
    check_size,
    compute_dtype,
    integer,
    number,
    shape_with,
    storage_dtype,
)
from fastdet.ops.core.dispatch import Operator, make_exportable
from fastdet.ops.core.vmap import Batched
from fastdet.ops.multibox import cast_ssd_outputs, check_ssd_outputs

__all__ = ["Detections", "multiclass_nms", "ssd_detect"]


class Detections(NamedTuple):
    """Each image's detections by falling score, padded to K = `max_detections` with 0, or -1 in labels and indices."""

    boxes: Tensor  #: `[B,K,4]`, as corners. They are not clipped to the image.
    scores: Tensor  #: `[B,K]`.
    labels: Tensor  #: int64 `[B,K]`.
    indices: Tensor  #: int64 `[B,K]`, the row of the input that each came from.
    counts: Tensor  #: int64 `[B]`, how many of an image's rows are detections.

    def to_dicts(self) -> list[dict[str, Tensor]]:
        """One dict of `boxes`, `scores` and `labels` per image, without padding, as torchvision's models return."""
        return [
            {"boxes": boxes[:found], "scores": scores[:found], "labels": labels[:found]}
            for boxes, scores, labels, found in zip(
                self.boxes, self.scores, self.labels, self.counts.tolist(), strict=True
            )
        ]


make_exportable(Detections)


def prepare_options(
    score_threshold: float, iou_threshold: float, top_k: int | None, max_detections: int, class_agnostic: bool
) -> tuple[Any, ...]:
    return (
        number("score_threshold", score_threshold),
        number("iou_threshold", iou_threshold, 0.0, 1.0),
        None if top_k is None else integer("top_k", top_k, 0, MAX_INTEGER),
        integer("max_detections", max_detections),
        class_agnostic,
    )


def detection_operator(
    family: str,
    name: str,
    inputs: str,
    prepare: Callable[..., tuple[Any, ...]],
    batched: tuple[str, ...],
    more_options: str = "",
) -> Operator:
    """An operator that takes these inputs and then the options, and returns the fields of `Detections`."""
    options = "float score_threshold, float iou_threshold, int? top_k, int max_detections, bool class_agnostic"
    results = ", ".join(f"Tensor {field}" for field in Detections._fields)

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        named = {name: value for (name, _), value in zip(operator.parameters, arguments, strict=True)}
        first = named[batched[0]]
        shape = (first.shape[0], named["max_detections"])
        boxes, scores = (first.new_empty(size, dtype=compute_dtype(first)) for size in ((*shape, 4), shape))
        return boxes, scores, *[first.new_empty(size, dtype=torch.int64) for size in (shape, shape, shape[:1])]

    schema = f"{name}({inputs}, {options}{more_options}) -> ({results})"
    operator = Operator(family, schema, prepare, fake, batched=Batched(batched), onnx="onnx")
    return operator


def _prepare_scores(
    boxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    iou_threshold: float,
    top_k: int | None,
    max_detections: int,
    class_agnostic: bool,
    max_candidates: int | None = None,
    best_class_only: bool = False,
    centred: bool = False,
    over_smaller: bool = False,
) -> tuple[Any, ...]:
    batch, rows, classes = shape_with("scores", scores, ("B", "N", "C"))
    check_size("scores", rows * classes, "scores in an image")
    per_class = isinstance(boxes, Tensor) and boxes.ndim == 4
    check_beside("boxes", boxes, (batch, rows, classes, 4) if per_class else (batch, rows, 4), scores)
    options = prepare_options(score_threshold, iou_threshold, top_k, max_detections, class_agnostic)
    if max_candidates is not None:
        max_candidates = integer("max_candidates", max_candidates, 0, MAX_INTEGER)
    dtype = compute_dtype(boxes, scores)
    boxes, scores = cast(boxes, dtype), cast(scores, storage_dtype(dtype, scores))
    return boxes, scores, *options, max_candidates, best_class_only, centred, over_smaller


def _prepare_ssd(
    offsets: Tensor, logits: Tensor, priors: Tensor, centre_variance: float, size_variance: float, *options: Any
) -> tuple[Any, ...]:
    _, rows, columns = check_ssd_outputs(offsets, logits, priors)
    check_size("logits", rows * (columns - 1), "scores in an image")
    check_variances(centre_variance, size_variance)
    tensors = cast_ssd_outputs(offsets, logits, priors, compute_dtype(offsets, logits, priors))
    return *tensors, centre_variance, size_variance, *prepare_options(*options)


_multiclass_nms = detection_operator(
    __name__,
    "multiclass_nms",
    "Tensor boxes, Tensor scores",
    _prepare_scores,
    batched=("boxes", "scores"),
    more_options=", int? max_candidates=None, bool best_class_only=False, bool centred=False, bool over_smaller=False",
)
_ssd_detect = detection_operator(
    __name__,
    "ssd_detect",
    "Tensor offsets, Tensor logits, Tensor priors, float centre_variance, float size_variance",
    _prepare_ssd,
    batched=("offsets", "logits"),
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
    max_candidates: int | None = None,
    best_class_only: bool = False,
    fmt: str = "xyxy",
    overlap: str = "iou",
) -> Detections:
    """Each image's best detections, after `nms` within each class.

    Views are read in place. For a YOLO head's `raw [B,4+C,N]`, pass `raw[:, :4].mT` and `raw[:, 4:].mT`.
    A box that is not finite is never kept, but it does take a place under `top_k` and `max_candidates`.

    Args:
        boxes: `[B,N,4]`, or `[B,N,C,4]` with a box for each class.
        scores: `[B,N,C]`.
        score_threshold: Candidates are the row-class pairs that score strictly above it.
        iou_threshold: A candidate goes when its IoU with a kept one of its class is strictly above it.
        top_k: Before NMS, cuts each class to its best candidates. The SSD paper's 200 can lose objects in a crowd.
        max_detections: How many of the best are kept.
        class_agnostic: All classes suppress one another.
        max_candidates: Before `top_k`, cuts each image to its best candidates, whatever their classes.
        best_class_only: Only a row's highest score can be a candidate: the first among equals, and never NaN.
        fmt: `xyxy`, or `cxcywh` for centres and sizes. The results are corners either way.
        overlap: `iou`, or `ios` for the intersection over the smaller box's area, which also removes an object's parts,
            as when merging the tiles of a large image.

    Returns:
        `Detections`, ordered by falling score, then row, then class.

    >>> found = multiclass_nms(torch.tensor([[[0.0, 0, 9, 9]] * 2]), torch.tensor([[[0.9, 0.0], [0.8, 0.7]]]))
    >>> found.to_dicts()[0]["scores"]
    tensor([0.9000, 0.7000])
    """
    if fmt != "xyxy" and fmt != "cxcywh":
        raise ValueError(f"fmt must be 'xyxy' or 'cxcywh', got {fmt!r}")
    if overlap != "iou" and overlap != "ios":
        raise ValueError(f"overlap must be 'iou' or 'ios', got {overlap!r}")
    options = score_threshold, iou_threshold, top_k, max_detections, bool(class_agnostic), max_candidates
    return Detections(
        *_multiclass_nms.call(boxes, scores, *options, bool(best_class_only), fmt == "cxcywh", overlap == "ios")
    )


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
    """SSD's detection (Liu et al. 2016, arXiv:1512.02325): softmax, `decode_boxes` and `multiclass_nms` in one.

    The options are those of these two functions.

    Args:
        offsets: `[B,P,4]`.
        logits: `[B,P,num_classes+1]`. Column 0 is the background, which is never detected.
        priors: `[P,4]`, as `cx, cy, w, h`.

    Returns:
        `Detections`, whose labels start at 0 for column 1.

    >>> found = ssd_detect(torch.zeros(1, 1, 4), torch.zeros(1, 1, 2), torch.tensor([[5.0, 5, 10, 10]]))
    >>> found.to_dicts()
    [{'boxes': tensor([[ 0.,  0., 10., 10.]]), 'scores': tensor([0.5000]), 'labels': tensor([0])}]
    """
    options = score_threshold, iou_threshold, top_k, max_detections, bool(class_agnostic)
    return Detections(*_ssd_detect.call(offsets, logits, priors, *variance_pair(variances), *options))
