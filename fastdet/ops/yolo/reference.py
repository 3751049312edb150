"""YOLOv1's grid targets, loss, gradient and detection."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.ops.core.geometry import corners, is_bad_label, is_object, paired_iou
from fastdet.ops.detection.reference import DetectionTensors, Options, multiclass_nms

BOX_SLOTS = 5  # object, x, y, w, h


def split_cells(grid: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """The class slots `[B,S,S,C]` and the box slots `[B,S,S,boxes,5]`."""
    boxes_per_cell = (grid.shape[3] - num_classes) // BOX_SLOTS
    return grid[..., :num_classes], torch.unflatten(grid[..., num_classes:], 3, (boxes_per_cell, BOX_SLOTS))


def yolo_targets(boxes: Tensor, labels: Tensor, num_classes: int, grid_size: int, boxes_per_cell: int) -> Tensor:
    batch, truths = labels.shape
    cell_count = grid_size * grid_size
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    counted = is_object(boxes, labels) & ((centres >= 0) & (centres <= 1)).all(2)
    origins = (centres * grid_size).floor().clamp(max=max(grid_size - 1, 0))
    sizes = (boxes[..., 2:] - boxes[..., :2]) * grid_size
    slots = torch.cat([torch.ones_like(boxes[..., :1]), centres * grid_size - origins, sizes], dim=2)
    one_hot = labels[:, :, None] == torch.arange(num_classes, device=labels.device)
    contents = pad(torch.cat([one_hot.to(boxes.dtype), *[slots] * boxes_per_cell], dim=2), (0, 0, 0, 1))

    # Ignored truths go to a spare cell, and cells without an owner read the spare row of zeros.
    cells = (origins[..., 1].long() * grid_size + origins[..., 0].long()).where(counted, cell_count)
    columns = torch.arange(truths, device=labels.device).expand(batch, truths)
    owners = labels.new_full((batch, cell_count + 1), truths).scatter_reduce(1, cells, columns, "amin")
    targets = contents.gather(1, owners[:, :cell_count, None].expand(-1, -1, contents.shape[2]))
    targets = targets.masked_fill(is_bad_label(labels, num_classes).any(1)[:, None, None], torch.nan)
    return torch.unflatten(targets, 1, (grid_size, grid_size))


class Errors(NamedTuple):
    """Predictions less what they should be, and 0 where a term does not apply."""

    localization: Tensor
    object: Tensor
    no_object: Tensor
    classification: Tensor


def yolo_errors(predictions: Tensor, targets: Tensor, num_classes: int) -> Errors:
    size = predictions.shape[1]
    classes, slots = split_cells(predictions, num_classes)
    wanted_classes, wanted_slots = split_cells(targets, num_classes)
    truth = wanted_slots[..., :1, :]
    has_object = truth[..., 0] != 0

    predicted_boxes = corners(slots[..., 1:3] / size, slots[..., 3:] * slots[..., 3:])
    iou = paired_iou(predicted_boxes, corners(truth[..., 1:3] / size, truth[..., 3:] / size))
    errors = slots[..., 1:] - torch.cat([truth[..., 1:3], (truth[..., 3:] / size).sqrt()], dim=4)
    best_iou, best = iou.max(3, keepdim=True)
    best = best.where(best_iou > 0, errors.square().sum(4).argmin(3, keepdim=True))
    responsible = has_object & (best == torch.arange(slots.shape[3], device=slots.device))
    return Errors(
        errors.where(responsible[..., None], 0),
        (slots[..., 0] - iou).where(responsible, 0),
        slots[..., 0].where(~responsible, 0),
        (classes - wanted_classes).where(has_object, 0),
    )


def term_scales(batch: int, coord_weight: float, noobj_weight: float) -> list[float]:
    return [weight / max(batch, 1) for weight in (coord_weight, 1, noobj_weight, 1)]


def yolo_loss(
    predictions: Tensor, targets: Tensor, num_classes: int, *weights: *tuple[float, float]
) -> tuple[Tensor, ...]:
    errors = yolo_errors(predictions, targets, num_classes)
    scales = term_scales(len(predictions), *weights)
    return tuple(error.square().sum() * scale for error, scale in zip(errors, scales, strict=True))


def yolo_loss_backward(
    localization_gradient: Tensor,
    object_gradient: Tensor,
    no_object_gradient: Tensor,
    classification_gradient: Tensor,
    predictions: Tensor,
    targets: Tensor,
    num_classes: int,
    *weights: *tuple[float, float],
) -> Tensor:
    gradients = (localization_gradient, object_gradient, no_object_gradient, classification_gradient)
    errors = yolo_errors(predictions, targets, num_classes)
    scales = term_scales(len(predictions), *weights)
    slopes = Errors(*(e * (g * (2 * scale)) for e, g, scale in zip(errors, gradients, scales, strict=True)))
    slots = torch.cat([(slopes.object + slopes.no_object)[..., None], slopes.localization], dim=4)
    return torch.cat([slopes.classification, slots.flatten(3)], dim=3)


def yolo_candidates(predictions: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Every predicted box `[B,N,4]` in image fractions, and its class scores `[B,N,C]`."""
    classes, slots = split_cells(predictions, num_classes)
    size = predictions.shape[1]
    steps = torch.arange(size, dtype=predictions.dtype, device=predictions.device)
    origins = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)[:, :, None]
    boxes = corners((origins + slots[..., 1:3]) / size, slots[..., 3:] * slots[..., 3:])
    scores = slots[..., :1].clamp(0, 1) * classes.clamp(0, 1).unsqueeze(3)
    return boxes.flatten(1, 3), scores.flatten(1, 3)


def yolo_detect(predictions: Tensor, num_classes: int, *options: *Options) -> DetectionTensors:
    boxes, scores = yolo_candidates(predictions, num_classes)
    return multiclass_nms(boxes, scores, *options)
