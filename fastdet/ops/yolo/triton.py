"""YOLOv1's grid targets, loss, gradient and detection. A program takes a block of cells."""

import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import (
    area,
    clamp,
    corners,
    divide,
    has_bad_label,
    iou,
    is_object,
    load_box,
    store_rows,
)
from fastdet.ops.core.triton.launch import blocks, device_function, image_and_block, kernel
from fastdet.ops.core.triton.strides import Strided, load_columns, locate_rows
from fastdet.ops.core.triton.sums import TERMS, add_partial_sums, store_partial_sums
from fastdet.ops.detection.reference import DetectionTensors, Options
from fastdet.ops.detection.triton import detect
from fastdet.ops.detection.triton_candidates import ROWS, list_block
from fastdet.ops.yolo import reference

BOX_SLOTS = tl.constexpr(reference.BOX_SLOTS)
CELLS = tl.constexpr(64)
TRUTHS = tl.constexpr(32)
SLOTS = tl.constexpr(32)


@device_function
def _locate(low: tl.tensor, high: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Along one axis: whether the centre is in the image, its cell, its offset in the cell, and the size in cells."""
    cells = size.to(low.dtype)
    centre = (low + high) * 0.5
    inside = (centre >= 0) & (centre <= 1)
    cell = tl.minimum(tl.where(inside, centre * cells, 0.0).to(tl.int32), size - 1)
    return inside, cell, centre * cells - cell.to(low.dtype), (high - low) * cells


@device_function
def _first_truths(boxes: tl.tensor, labels: tl.tensor, count: tl.tensor, cell: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The first truth whose centre is in each cell, or the number of truths."""
    owners = tl.full((CELLS, TRUTHS), count, tl.int32)
    start = 0
    while start < count:
        column = start + tl.arange(0, TRUTHS)[None, :]
        box = load_box(boxes + column.to(tl.int64) * 4, column < count)
        x, y = _locate(box[0], box[2], size), _locate(box[1], box[3], size)
        counted = is_object(box, tl.load(labels + column, column < count, -1)) & x[0] & y[0]
        owners = tl.minimum(owners, tl.where(counted & (y[1] * size + x[1] == cell[:, None]), column, count))
        start += TRUTHS
    return tl.min(owners, 1)


@kernel(warps=8)
def _fill_targets(
    boxes: tl.tensor,
    labels: tl.tensor,
    targets: tl.tensor,
    truth_count: tl.int32,
    classes: tl.int32,
    size: tl.int32,
    width: tl.int32,
) -> None:
    image, cell = image_and_block(tl.program_id(0), size * size, CELLS)
    boxes += image * truth_count * 4
    labels += image * truth_count
    owner = _first_truths(boxes, labels, truth_count, cell, size)[:, None]
    owned = owner < truth_count
    box, label = load_box(boxes + owner.to(tl.int64) * 4, owned), tl.load(labels + owner, owned, -1)
    x, y = _locate(box[0], box[2], size), _locate(box[1], box[3], size)
    bad = has_bad_label(labels, truth_count, classes, TRUTHS)
    start = 0
    while start < width:
        column = start + tl.arange(0, SLOTS)[None, :]
        slot = (column - classes) % BOX_SLOTS
        value = tl.where(slot == 1, x[2], tl.where(slot == 2, y[2], tl.where(slot == 3, x[3], y[3])))
        value = tl.where(column < classes, (column == label).to(value.dtype), tl.where(slot == 0, 1.0, value))
        value = tl.where(bad, float("nan"), tl.where(owned, value, 0.0))
        place = (image * size * size + cell[:, None]) * width + column
        tl.store(targets + place, value, (cell[:, None] < size * size) & (column < width))
        start += SLOTS


@device_function
def _square_root(value: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(value) if value.dtype == tl.float32 else tl.sqrt(value)


@device_function
def _load_slots(cells: tl.tuple, column: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The four numbers that follow the confidence in this column of each cell."""
    first, step = cells
    return load_box(first + (column + 1) * step, mask, step)


@device_function
def _load_confidence(cells: tl.tuple, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    first, step = cells
    return tl.load(first + column * step, mask, 0.0)


@device_function
def _responsible_boxes(predicted: tl.tuple, target: tl.tuple, mask: tl.tensor, grid: tl.tuple) -> tl.tuple:
    """For cells from `locate_rows`: the responsible box's first column or -1, its IoU and its four errors."""
    classes, size, width = grid
    has_object = _load_confidence(target, classes, mask) != 0
    x, y, width_in_cells, height_in_cells = _load_slots(target, classes, has_object)
    cells = size.to(x.dtype)
    extent = (divide(width_in_cells, cells), divide(height_in_cells, cells))
    truth = corners((divide(x, cells), divide(y, cells), extent[0], extent[1]))
    truth_area, wanted = area(truth), (x, y, _square_root(extent[0]), _square_root(extent[1]))

    best = tl.full((CELLS,), -1, tl.int32)
    best_iou, least = tl.full((CELLS,), -1, x.dtype), tl.full((CELLS,), 0, x.dtype)
    column = classes
    while column < width:
        slots = _load_slots(predicted, column, has_object)
        box = corners((divide(slots[0], cells), divide(slots[1], cells), slots[2] * slots[2], slots[3] * slots[3]))
        overlap = iou(box, area(box), truth, truth_area)
        squared = _sum_of_squares(_difference(slots, wanted))
        # As in `torch.argmin`, the first NaN is the least.
        closer = (squared < least) | ((squared != squared) & (least == least))
        better = has_object & ((overlap > best_iou) | ((best_iou == 0) & closer))
        best = tl.where(better, column, best)
        best_iou, least = tl.where(better, overlap, best_iou), tl.where(better, squared, least)
        column += BOX_SLOTS
    return best, best_iou, _difference(_load_slots(predicted, best, has_object), wanted)


@device_function
def _difference(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]


@device_function
def _sum_of_squares(a: tl.tuple) -> tl.tensor:
    return a[0] * a[0] + a[1] * a[1] + a[2] * a[2] + a[3] * a[3]


@device_function
def _class_errors(predicted: tl.tuple, target: tl.tuple, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(mask, load_columns(predicted, column, mask) - load_columns(target, column, mask), 0.0)


@device_function
def _confidence_errors(confidence: tl.tensor, responsible: tl.tensor, overlap: tl.tensor) -> tl.tuple:
    """One box's errors in the object and no-object terms."""
    return tl.where(responsible, confidence - overlap, 0.0), tl.where(responsible, 0.0, confidence)


@kernel(warps=8)
def _sum_errors(
    predictions: Strided,
    targets: Strided,
    partial_sums: tl.tensor,
    classes: tl.int32,
    size: tl.int32,
    width: tl.int32,
) -> None:
    image, cell = image_and_block(tl.program_id(0), size * size, CELLS)
    mask = cell < size * size
    predicted = locate_rows(predictions, image, cell, size * size, width)
    target = locate_rows(targets, image, cell, size * size, width)
    best, overlap, errors = _responsible_boxes(predicted, target, mask, (classes, size, width))

    present, absent = tl.full((CELLS,), 0, overlap.dtype), tl.full((CELLS,), 0, overlap.dtype)
    first = classes
    while first < width:
        present_error, absent_error = _confidence_errors(
            _load_confidence(predicted, first, mask), best == first, overlap
        )
        present += present_error * present_error
        absent += absent_error * absent_error
        first += BOX_SLOTS

    classification = tl.full((CELLS, SLOTS), 0, overlap.dtype)
    start = 0
    while start < classes:
        column = start + tl.arange(0, SLOTS)[None, :]
        error = _class_errors(predicted, target, column, (best >= 0)[:, None] & (column < classes))
        classification += error * error
        start += SLOTS
    store_partial_sums(partial_sums, (_sum_of_squares(errors), present, absent, classification))


@kernel(warps=1)
def _scale_sums(
    partial_sums: tl.tensor,
    localization: tl.tensor,
    present: tl.tensor,
    absent: tl.tensor,
    classification: tl.tensor,
    programs: tl.int32,
    localization_scale: tl.float64,
    present_scale: tl.float64,
    absent_scale: tl.float64,
    classification_scale: tl.float64,
) -> None:
    dtype: tl.constexpr = partial_sums.dtype.element_ty
    tl.store(localization, add_partial_sums(partial_sums, programs, 0) * tl.full((), localization_scale, dtype))
    tl.store(present, add_partial_sums(partial_sums, programs, 1) * tl.full((), present_scale, dtype))
    tl.store(absent, add_partial_sums(partial_sums, programs, 2) * tl.full((), absent_scale, dtype))
    tl.store(classification, add_partial_sums(partial_sums, programs, 3) * tl.full((), classification_scale, dtype))


@kernel(warps=8)
def _fill_gradient(
    localization: tl.tensor,
    present: tl.tensor,
    absent: tl.tensor,
    classification: tl.tensor,
    predictions: Strided,
    targets: Strided,
    gradient: tl.tensor,
    classes: tl.int32,
    size: tl.int32,
    width: tl.int32,
    localization_scale: tl.float64,
    present_scale: tl.float64,
    absent_scale: tl.float64,
    classification_scale: tl.float64,
) -> None:
    dtype: tl.constexpr = predictions[0].dtype.element_ty
    by_localization = tl.load(localization) * tl.full((), 2 * localization_scale, dtype)
    by_present = tl.load(present) * tl.full((), 2 * present_scale, dtype)
    by_absent = tl.load(absent) * tl.full((), 2 * absent_scale, dtype)
    by_classification = tl.load(classification) * tl.full((), 2 * classification_scale, dtype)
    image, cell = image_and_block(tl.program_id(0), size * size, CELLS)
    mask = cell < size * size
    predicted = locate_rows(predictions, image, cell, size * size, width)
    target = locate_rows(targets, image, cell, size * size, width)
    slopes = gradient + (image * size * size + cell) * width
    best, overlap, errors = _responsible_boxes(predicted, target, mask, (classes, size, width))

    first = classes
    while first < width:
        present_error, absent_error = _confidence_errors(
            _load_confidence(predicted, first, mask), best == first, overlap
        )
        tl.store(slopes + first, present_error * by_present + absent_error * by_absent, mask)
        for slot in tl.static_range(4):
            tl.store(slopes + first + (1 + slot), tl.where(best == first, errors[slot], 0.0) * by_localization, mask)
        first += BOX_SLOTS

    start = 0
    while start < classes:
        column = start + tl.arange(0, SLOTS)[None, :]
        error = _class_errors(predicted, target, column, (best >= 0)[:, None] & (column < classes))
        tl.store(slopes[:, None] + column, error * by_classification, mask[:, None] & (column < classes))
        start += SLOTS


def _cells(grid: Tensor) -> Tensor:
    """A row for each cell. A contiguous grid reads as that already."""
    return grid if grid.is_contiguous() else grid.flatten(1, 2)


def yolo_targets(boxes: Tensor, labels: Tensor, num_classes: int, grid_size: int, boxes_per_cell: int) -> Tensor:
    batch, width = labels.shape[0], num_classes + BOX_SLOTS.value * boxes_per_cell
    truth_count = labels.shape[1]
    targets = boxes.new_empty((batch, grid_size, grid_size, width))
    programs = batch * blocks(grid_size * grid_size, CELLS)
    _fill_targets(programs, (boxes, labels, targets), truth_count, num_classes, grid_size, width)
    return targets


def yolo_loss(
    predictions: Tensor, targets: Tensor, num_classes: int, *weights: *tuple[float, float]
) -> tuple[Tensor, ...]:
    batch, size, _, width = predictions.shape
    programs = batch * blocks(size * size, CELLS)
    partial_sums = predictions.new_empty((programs, TERMS.value))
    _sum_errors(programs, (_cells(predictions), _cells(targets), partial_sums), num_classes, size, width)
    terms = tuple(predictions.new_empty(()) for _ in range(TERMS.value))
    _scale_sums(1, (partial_sums, *terms), programs, *reference.term_scales(batch, *weights))
    return terms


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
    batch, size, _, width = predictions.shape
    gradient = predictions.new_empty(predictions.shape)
    upstream = (localization_gradient, object_gradient, no_object_gradient, classification_gradient)
    tensors = (*upstream, _cells(predictions), _cells(targets), gradient)
    scales = reference.term_scales(batch, *weights)
    _fill_gradient(batch * blocks(size * size, CELLS), tensors, num_classes, size, width, *scales)
    return gradient


@device_function
def _yolo_score(source: tl.tuple, label: tl.tensor, mask: tl.tensor) -> tl.tensor:
    cell, confidence = source
    return confidence[:, None] * clamp(load_columns(cell, label, mask), 0, 1)


@kernel(warps=4)
def list_yolo(
    predictions: Strided,
    boxes: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    counters: tl.tensor,
    list_length: tl.int64,
    rows: tl.int32,
    classes: tl.int32,
    score_threshold: tl.float64,
    size: tl.int32,
    boxes_per_cell: tl.int32,
) -> None:
    dtype: tl.constexpr = predictions[0].dtype.element_ty
    image, row = image_and_block(tl.program_id(0), rows, ROWS)
    cell_index = row // boxes_per_cell
    cell = locate_rows(predictions, image, cell_index, size * size, classes + boxes_per_cell * BOX_SLOTS)
    column = classes + row % boxes_per_cell * BOX_SLOTS
    source = (cell, clamp(_load_confidence(cell, column, row < rows), 0, 1))
    lists = (keys, positions, counters, list_length)
    threshold = tl.full((), score_threshold, dtype)
    listed = list_block(_yolo_score, source, (image, row, row < rows), lists, classes, threshold)
    x, y, root_width, root_height = _load_slots(cell, column, listed)
    x = divide((cell_index % size).to(dtype) + x, size.to(dtype))
    y = divide((cell_index // size).to(dtype) + y, size.to(dtype))
    store_rows(boxes, image * rows + row, corners((x, y, root_width * root_width, root_height * root_height)), listed)


def yolo_detect(predictions: Tensor, num_classes: int, *options: *Options) -> DetectionTensors:
    batch, size, _, width = predictions.shape
    boxes_per_cell = (width - num_classes) // BOX_SLOTS.value
    boxes = predictions.new_empty((batch, size * size * boxes_per_cell, 4))
    return detect(list_yolo, (_cells(predictions), boxes), (size, boxes_per_cell), boxes, num_classes, options)
