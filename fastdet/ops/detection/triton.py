"""From class scores and boxes to each image's best detections.

Once the candidates are listed, one program per image selects the best few hundred, sorts only those, and runs greedy
NMS over them for all classes at once. It comes back for the next chunk only while it still lacks detections, so most
candidates are never sorted or compared. When a chunk yields almost nothing, one sweep drops from the whole list what
the kept boxes suppress, so that clusters of duplicates are not sorted either.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import area, corners, ios, iou, load_box, nan_unless_finite, store_rows
from fastdet.ops.core.triton.launch import Kernel, blocks, device_function, kernel
from fastdet.ops.core.triton.ranking import SCAN, find_cut, key_value, precedes, rank_by_counting
from fastdet.ops.core.triton.strides import Strided, locate_rows
from fastdet.ops.detection.reference import DetectionTensors, Options
from fastdet.ops.detection.triton_candidates import ROWS, list_best_scores, list_scores, list_ssd
from fastdet.ops.suppression.triton import max_over_kept, suppressed_by_kept

# Sorting a chunk costs its length squared, and selecting it costs this many times the length of the list. Chunks
# grow while the second dominates.
SELECTION_COST = tl.constexpr(16)
FIRST_CHUNK = tl.constexpr(512)
LONGEST_CHUNK = tl.constexpr(4096)
SORTED, SORT_BLOCK = tl.constexpr(128), tl.constexpr(64)
TILE = tl.constexpr(64)
KEPT_BLOCK = tl.constexpr(64)
SWEEP_BLOCK = tl.constexpr(4)
# In units of one comparison in a sweep: what a sweep spends besides on each candidate, and what sorting and NMS spend.
SWEEP_COST, CHUNK_COST = tl.constexpr(24), tl.constexpr(400)
PADDING = tl.constexpr(512)


@device_function
def _read_list(source: tl.tuple, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return tl.load(source[0] + index, mask, 0), tl.load(source[1] + index, mask, 0), mask


@device_function
def _write_list(target: tl.tuple, index: tl.tensor, key: tl.tensor, position: tl.tensor, mask: tl.tensor) -> None:
    tl.store(target[0] + index, key, mask)
    tl.store(target[1] + index, position, mask)


@device_function
def _ios(box: tl.tuple, other: tl.tuple, _setting: tl.tensor) -> tl.tensor:
    return ios(box, area(box), other, area(other))


@device_function
def _unsuppressed(
    position: tl.tensor, mask: tl.tensor, context: tl.tuple, kept: tl.tuple, block: tl.constexpr
) -> tl.tuple:
    """The candidates' boxes and NMS groups, and which are finite and overlap no kept box."""
    boxes, image, box_count, classes_per_box, centred, classes, class_agnostic, over_smaller, threshold = context
    first, step = locate_rows(boxes, image, position // classes_per_box, box_count, 4)
    box = load_box(first, True, step)
    if centred:
        box = corners(box)
    group = tl.where(class_agnostic != 0, 0, position % classes)
    free = mask & (nan_unless_finite(box) == 0)
    if over_smaller:
        suppressed = free & (max_over_kept(_ios, box, group, kept, threshold, block // 4) > threshold)
    else:
        suppressed = suppressed_by_kept(box, group, free, kept, threshold, block)
    return box, group, free ^ suppressed


@device_function
def _sweep(waiting: tl.tuple, count: tl.tensor, context: tl.tuple, kept: tl.tuple) -> tl.tensor:
    """Drop the waiting candidates that can no longer be kept. Returns how many are left."""
    left = 0
    start = 0
    while start < count:
        index = start + tl.arange(0, SCAN)
        key, position, mask = _read_list(waiting, index, index < count)
        free = _unsuppressed(position, mask, context, kept, SWEEP_BLOCK)[2].to(tl.int32)
        tl.debug_barrier()
        _write_list(waiting, left + tl.cumsum(free, 0) - 1, key, position, free != 0)
        left += tl.sum(free, 0)
        start += SCAN
    tl.debug_barrier()
    return left


@device_function
def _sweep_pays(
    left: tl.tensor, kept_count: tl.tensor, missing: tl.tensor, taken: tl.tensor, gain: tl.tensor
) -> tl.tensor:
    """Whether a sweep costs less than finding the missing detections at the last chunk's rate."""
    needed = tl.minimum(missing.to(tl.int64) * taken // tl.maximum(gain, 1), left)
    return needed * CHUNK_COST > left.to(tl.int64) * (kept_count + SWEEP_COST)


@device_function
def _take_chunk(waiting: tl.tuple, count: tl.tensor, chunk: tl.tuple, room: tl.tensor, quotas: tl.tuple) -> tl.tuple:
    """Move the best waiting candidates to the chunk, and close up the rest. Returns the lengths of both lists."""
    seen, classes, top_k, has_top_k = quotas
    cut_key, cut_position = find_cut(_read_list, waiting, (count, room // 2, room), count, waiting[0].dtype.element_ty)
    taken = 0
    left = 0
    start = 0
    while start < count:
        index = start + tl.arange(0, SCAN)
        key, position, wanted = _read_list(waiting, index, index < count)
        if has_top_k:
            wanted &= tl.load(seen + position % classes) < top_k
        best = precedes(key, position, cut_key, cut_position)
        # One scan counts both kinds, in the two halves of a word.
        steps = tl.where(wanted, tl.where(best, 1, 1 << 16), 0)
        ahead, total = tl.cumsum(steps, 0) - steps, tl.sum(steps, 0)
        tl.debug_barrier()
        _write_list(chunk, taken + (ahead & 0xFFFF), key, position, steps == 1)
        _write_list(waiting, left + (ahead >> 16), key, position, steps > 1)
        taken += total & 0xFFFF
        left += total >> 16
        start += SCAN
    tl.debug_barrier()
    return taken, left


@device_function
def _sort(chunk: tl.tuple, count: tl.tensor, ranked: tl.tuple) -> None:
    start = 0
    while start < count:
        index = start + tl.arange(0, SORTED)
        key, position, mask = _read_list(chunk, index, index < count)
        _write_list(ranked, rank_by_counting(_read_list, chunk, count, key, position, SORT_BLOCK), key, position, mask)
        start += SORTED
    tl.debug_barrier()


@device_function
def _within_top_k(label: tl.tensor, mask: tl.tensor, seen: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """Count a tile towards its classes, and return which of its candidates are among their class's best."""
    lane = tl.arange(0, TILE)
    same = (label[:, None] == label[None, :]) & mask[:, None]
    # The low half counts the earlier candidates of the class, and the high half the others.
    tally = tl.sum(tl.where(same, tl.where(lane[:, None] < lane[None, :], 1, 1 << 16), 0), 0)
    rank = tl.load(seen + label) + (tally & 0xFFFF)
    tl.debug_barrier()
    tl.store(seen + label, rank + 1, mask & (tally >> 16 == 1))
    return mask & (rank < top_k)


@device_function
def _survivors(
    box: tl.tuple, group: tl.tensor, free: tl.tensor, over_smaller: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """Greedy NMS among the free boxes of a tile. Each pass decides at least one more."""
    lane = tl.arange(0, TILE)
    down = (box[0][:, None], box[1][:, None], box[2][:, None], box[3][:, None])
    across = (box[0][None, :], box[1][None, :], box[2][None, :], box[3][None, :])
    comparable = (lane[:, None] < lane[None, :]) & (group[:, None] == group[None, :])
    if over_smaller:
        suppresses = comparable & (ios(down, area(down), across, area(across)) > threshold)
    else:
        suppresses = comparable & (iou(down, area(down), across, area(across)) > threshold)
    survivors = free
    changed = 1
    while changed != 0:
        previous = survivors
        survivors = free & (tl.max((suppresses & previous[:, None]).to(tl.int32), 0) == 0)
        changed = tl.max((survivors != previous).to(tl.int32), 0)
    return survivors


@device_function
def _write_detections(outputs: tl.tuple, place: tl.tensor, detections: tl.tuple, mask: tl.tensor) -> None:
    store_rows(outputs[0], place, detections[0], mask)
    for field in tl.static_range(1, 4):
        tl.store(outputs[field] + place, detections[field], mask)


@kernel(warps=16)
def _keep_best(
    boxes: Strided,
    keys: tl.tensor,
    positions: tl.tensor,
    counters: tl.tensor,
    kept_boxes: tl.tensor,
    kept_scores: tl.tensor,
    kept_labels: tl.tensor,
    kept_rows: tl.tensor,
    counts: tl.tensor,
    list_length: tl.int64,
    rows: tl.int32,
    classes: tl.int32,
    top_k: tl.int32,
    capacity: tl.int32,
    quota: tl.int32,
    box_count: tl.int32,
    class_agnostic: tl.int32,
    centred: tl.int32,
    over_smaller: tl.int32,
    iou_threshold: tl.float64,
) -> None:
    """`quota` is how many more of the ranked candidates may take part."""
    dtype: tl.constexpr = boxes[0].dtype.element_ty
    threshold = tl.full((), iou_threshold, dtype)
    image = tl.program_id(0).to(tl.int64)
    counters += image * (classes + 1)
    first = image * capacity
    outputs = (kept_boxes + first * 4, kept_scores + first, kept_labels + first, kept_rows + first)
    waiting = (keys + image * list_length, positions + image * list_length)
    longest = tl.minimum(rows * classes, LONGEST_CHUNK)
    chunk = (waiting[0] + rows * classes, waiting[1] + rows * classes)
    ranked = (chunk[0] + longest, chunk[1] + longest)
    kept_groups = ranked[1] + longest

    left = tl.load(counters)
    room = tl.full((), FIRST_CHUNK, tl.int32)
    classes_per_box = tl.where(box_count == rows, classes, 1)
    context = (boxes, image, box_count, classes_per_box, centred, classes, class_agnostic, over_smaller, threshold)
    found = 0
    swept = 0
    while (left > 0) & (quota > 0) & (found < capacity):
        # Every candidate counts towards the quota, so none may be dropped early while that can still run out.
        drops_full_classes = (top_k < rows) & (left <= quota)
        taken, left = _take_chunk(waiting, left, chunk, room, (counters + 1, classes, top_k, drops_full_classes))
        _sort(chunk, taken, ranked)
        taken = tl.minimum(taken, quota)
        quota -= taken
        found_before = found
        start = 0
        while (start < taken) & (found < capacity):
            index = start + tl.arange(0, TILE)
            key, position, free = _read_list(ranked, index, index < taken)
            row, label = position // classes, position % classes
            if top_k < rows:
                free = _within_top_k(label, free, counters + 1, top_k)
            kept = (outputs[0], kept_groups, tl.full((), 0, tl.int32), found)
            box, group, free = _unsuppressed(position, free, context, kept, KEPT_BLOCK)
            survivors = _survivors(box, group, free, over_smaller, threshold)
            place = found + tl.cumsum(survivors.to(tl.int32), 0) - 1
            survivors &= place < capacity
            _write_detections(outputs, place, (box, key_value(key, dtype), label, row), survivors)
            tl.store(kept_groups + place, group, survivors)
            found = tl.minimum(tl.max(place, 0) + 1, capacity)
            tl.debug_barrier()
            start += TILE
        # Suppressed candidates count towards `top_k`, so with one they must stay.
        may_sweep = (top_k == rows) & (left <= quota)
        if may_sweep & _sweep_pays(left, found - swept, capacity - found, taken, found - found_before):
            left = _sweep(waiting, left, context, (outputs[0], kept_groups, swept, found))
            swept = found
        if (room < LONGEST_CHUNK) & (room * room // SELECTION_COST < left):
            room *= 2

    tl.store(counts + image, found)
    while found < capacity:
        spare = found + tl.arange(0, PADDING)
        zero, none = tl.full((PADDING,), 0, dtype), tl.full((PADDING,), -1, tl.int64)
        _write_detections(outputs, spare, ((zero, zero, zero, zero), zero, none, none), spare < capacity)
        found += PADDING


def detect(
    lister: Kernel,
    inputs: tuple[Tensor, ...],
    settings: tuple[float, ...],
    boxes: Tensor,
    classes: int,
    options: Options,
    max_candidates: int | None = None,
    centred: bool = False,
    over_smaller: bool = False,
) -> DetectionTensors:
    """List the candidates from `inputs` and `settings`, then keep the best. `boxes` is valid in the listed rows."""
    score_threshold, iou_threshold, top_k, capacity, class_agnostic = options
    batch, rows = boxes.shape[:2]
    boxes = boxes.flatten(1, -2)  # with a box for each class, a row for each pair
    pairs = rows * classes
    per_class = rows if top_k is None else min(top_k, rows)
    # An image's list is followed by a chunk, the same sorted, and the groups of the kept boxes.
    list_length = pairs + 2 * min(pairs, LONGEST_CHUNK.value) + min(pairs, capacity)
    keys = boxes.new_empty((batch, list_length), dtype=torch.uint64 if boxes.dtype is torch.float64 else torch.uint32)
    positions = boxes.new_empty((batch, list_length), dtype=torch.int32)
    # Per image: the number of candidates, then how many of each class have been ranked.
    lists = (keys, positions, positions.new_zeros((batch, classes + 1)))
    lister(batch * blocks(rows, ROWS), (*inputs, *lists), list_length, rows, classes, score_threshold, *settings)

    shape = (batch, capacity)
    labels = boxes.new_empty(shape, dtype=torch.int64)
    outputs = (
        boxes.new_empty((*shape, 4)),
        boxes.new_empty(shape),
        labels,
        labels.new_empty(shape),
        labels.new_empty(batch),
    )
    sizes = (list_length, rows, classes, per_class, capacity)
    quota = pairs if max_candidates is None else min(max_candidates, pairs)
    flags = int(class_agnostic), int(centred), int(over_smaller)
    _keep_best(batch, (boxes, *lists, *outputs), *sizes, quota, boxes.shape[1], *flags, iou_threshold)
    return outputs


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    iou_threshold: float,
    top_k: int | None,
    max_detections: int,
    class_agnostic: bool,
    max_candidates: int | None,
    best_class_only: bool,
    centred: bool,
    over_smaller: bool,
) -> DetectionTensors:
    lister = list_best_scores if best_class_only else list_scores
    options = score_threshold, iou_threshold, top_k, max_detections, class_agnostic
    return detect(lister, (scores,), (), boxes, scores.shape[2], options, max_candidates, centred, over_smaller)


def ssd_detect(
    offsets: Tensor, logits: Tensor, priors: Tensor, centre_variance: float, size_variance: float, *options: *Options
) -> DetectionTensors:
    _, _, columns = logits.shape
    boxes = priors.new_empty(offsets.shape)
    inputs = (offsets, logits, priors, boxes)
    return detect(list_ssd, inputs, (centre_variance, size_variance), boxes, columns - 1, options)
