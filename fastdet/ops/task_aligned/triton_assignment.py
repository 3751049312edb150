"""Task-aligned assignment, with no matrix of truths by points.

The hull of a block of consecutive points rules it out for most truths. Each truth gets a program, which claims its best
points. Each block then gets one, which settles the points that several truths claimed. The second cut is the same
selection again. Only integers are atomic, so no result depends on timing.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.box_math import divide, is_object, load_box, load_strided_rows
from fastdet.ops.core.triton.iou_variants import COMPLETE, iou_variant, measure
from fastdet.ops.core.triton.launch import blocks, device_function, image_and_block, kernel
from fastdet.ops.core.triton.logistic import logistic
from fastdet.ops.core.triton.ranking import LAST_POSITION, precedes, rank_key
from fastdet.ops.core.triton.strides import Strided, locate_rows
from fastdet.ops.task_aligned import reference

CIOU_EPSILON = tl.constexpr(reference.CIOU_EPSILON)
POINTS = tl.constexpr(128)
# How many hulls, or truths, are tested at once.
SCREENED = tl.constexpr(128)
# How many of a truth's best points one pass finds.
KEPT = tl.constexpr(16)
# A claim adds this and the truth's column, so a sum below twice this is one truth's.
CLAIM = tl.constexpr(1 << 32)


@device_function
def _reaches(region: tl.tuple, hull: tl.tuple) -> tl.tensor:
    """Whether a region may hold some of the points that have this hull. For a single point, whether it does."""
    return (region[0] < hull[2]) & (hull[0] < region[2]) & (region[1] < hull[3]) & (hull[1] < region[3])


@device_function
def _load_points(points: tl.tensor, point: tl.tensor, count: tl.tensor) -> tl.tuple:
    """As boxes. No region reaches those past the last."""
    first = points + point.to(tl.int64) * 2
    x, y = tl.load(first, point < count, float("nan")), tl.load(first + 1, point < count, float("nan"))
    return x, y, x, y


@device_function
def _load_truths(truths: tl.tuple, slot: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Their boxes and labels, whether they have candidates, and where those lie."""
    boxes, labels, classes, min_side, enlarge_below = truths
    box, label = load_box(boxes + slot * 4, mask), tl.load(labels + slot, mask, -1)
    half, least = tl.full((), min_side, box[0].dtype) * 0.5, tl.full((), enlarge_below, box[0].dtype)
    x, is_narrow = (box[0] + box[2]) * 0.5, box[2] - box[0] < least
    y, is_low = (box[1] + box[3]) * 0.5, box[3] - box[1] < least
    region = (
        tl.where(is_narrow, x - half, box[0]),
        tl.where(is_low, y - half, box[1]),
        tl.where(is_narrow, x + half, box[2]),
        tl.where(is_low, y + half, box[3]),
    )
    return box, label, is_object(box, label) & (label < classes), region


@device_function
def _overlap(predicted: tl.tuple, truth: tl.tuple) -> tl.tensor:
    epsilon = tl.full((), CIOU_EPSILON, predicted[0].dtype)
    pair = measure(predicted, COMPLETE, epsilon), measure(truth, COMPLETE, epsilon)
    ciou = iou_variant(pair[0], pair[1], COMPLETE, (epsilon, epsilon, epsilon))
    return tl.where(ciou < 0, 0.0, ciou)


@device_function
def _log_power(log_base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """0 to the power of 0 is 1."""
    factor = tl.full(log_base.shape, exponent, log_base.dtype)
    return tl.where((factor == 0) & (log_base == float("-inf")), 0.0, factor * log_base)


@device_function
def _fit(outputs: tl.tuple, point: tl.tensor, mask: tl.tensor, truth: tl.tuple, label: tl.tensor) -> tl.tuple:
    """The logarithm of the metric, and the overlap."""
    scores, predicted, image, point_count, classes, are_logits, alpha, beta = outputs
    dtype: tl.constexpr = truth[0].dtype
    overlap = _overlap(load_strided_rows(predicted, image, point, point_count, mask, dtype), truth)
    first, step = locate_rows(scores, image, point, point_count, classes)
    score = tl.load(first + label * step, mask).to(dtype)
    log_score = -logistic(score)[3] if are_logits != 0 else tl.log(tl.where(score <= 1, score, float("nan")))
    return _log_power(log_score, alpha) + _log_power(tl.log(overlap), beta), overlap


@kernel(warps=4)
def _find_hulls(points: tl.tensor, hulls: tl.tensor, point_count: tl.int32) -> None:
    box = _load_points(points, tl.program_id(0) * POINTS + tl.arange(0, POINTS), point_count)
    for axis in tl.static_range(2):
        is_number = box[axis] == box[axis]
        tl.store(hulls + tl.program_id(0) * 4 + axis, tl.min(tl.where(is_number, box[axis], float("inf")), 0))
        tl.store(hulls + tl.program_id(0) * 4 + axis + 2, tl.max(tl.where(is_number, box[axis], float("-inf")), 0))


@device_function
def _keep_best(kept: tl.tuple, key: tl.tensor, point: tl.tensor, counted: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Merges entries into the sorted keys and points that are kept, by counting what precedes each."""
    kept_key, kept_point = kept
    slots = tl.arange(0, KEPT)
    is_ahead = precedes(key[None, :], point[None, :], kept_key[:, None], kept_point[:, None])
    place = KEPT - tl.sum(is_ahead.to(tl.int32), 0)
    counted &= place < wanted
    if tl.max(counted.to(tl.int32), 0) != 0:
        rivals = counted[:, None] & precedes(key[:, None], point[:, None], key[None, :], point[None, :])
        place += tl.sum(rivals.to(tl.int32), 0)
        is_new = counted[None, :] & (place[None, :] == slots[:, None])
        is_old = (slots + tl.sum((is_ahead & counted[None, :]).to(tl.int32), 1))[None, :] == slots[:, None]
        kept_key = tl.sum(tl.where(is_new, key[None, :], 0), 1) + tl.sum(tl.where(is_old, kept_key[None, :], 0), 1)
        old_point = tl.sum(tl.where(is_old, kept_point[None, :], 0), 1)
        kept_point = tl.sum(tl.where(is_new, point[None, :], 0), 1) + old_point
    return kept_key, kept_point


@device_function
def _take_best(
    read: tl.constexpr, take: tl.constexpr, source: tl.tuple, index: tl.tuple, region: tl.tuple, count: tl.tensor
) -> None:
    """Calls `take(source, points, mask)` with the region's `count` best points, up to `KEPT` at a time.

    `read(source, points, inside)` gives their metrics, and which of them take part.
    """
    points, hulls, point_count = index
    key_type: tl.constexpr = tl.uint32 if region[0].dtype == tl.float32 else tl.uint64
    block_count, slots = (point_count + (POINTS - 1)) // POINTS, tl.arange(0, KEPT)
    last_key, last_point = tl.full((), 0, key_type), tl.full((), -1, tl.int32)
    while count > 0:
        kept_key = tl.full((KEPT,), (1 << key_type.primitive_bitwidth) - 1, key_type)
        kept_point = tl.full((KEPT,), LAST_POSITION, tl.int32)
        wanted, start = tl.minimum(count, KEPT), 0
        while start < block_count:
            screened = start + tl.arange(0, SCREENED)
            is_near = (screened < block_count) & _reaches(
                region, load_box(hulls + screened * 4, screened < block_count)
            )
            block = tl.min(tl.where(is_near, screened, block_count), 0)
            while block < block_count:
                point = block * POINTS + tl.arange(0, POINTS)
                metric, counted = read(source, point, _reaches(region, _load_points(points, point, point_count)))
                key = rank_key(metric)
                counted &= precedes(last_key, last_point, key, point)
                kept_key, kept_point = _keep_best((kept_key, kept_point), key, point, counted, wanted)
                block = tl.min(tl.where(is_near & (screened > block), screened, block_count), 0)
            start += SCREENED
        take(source, kept_point, (slots < wanted) & (kept_point < LAST_POSITION))
        count -= KEPT
        if count > 0:
            last_key, last_point = tl.max(kept_key, 0), tl.sum(tl.where(slots == KEPT - 1, kept_point, 0), 0)
            count = tl.where(last_point < LAST_POSITION, count, 0)


@device_function
def _read_candidates(source: tl.tuple, point: tl.tensor, inside: tl.tensor) -> tl.tuple:
    outputs, box, label, _, _ = source
    metric = _fit(outputs, point, inside, box, label)[0]
    return metric, inside & (metric != float("-inf"))


@device_function
def _claim(source: tl.tuple, point: tl.tensor, mask: tl.tensor) -> None:
    _, _, _, claims, truth = source
    tl.atomic_add(claims + point, truth + CLAIM, mask, sem="relaxed")


@kernel(warps=4)
def _claim_points(
    scores: Strided,
    predicted: Strided,
    points: tl.tensor,
    boxes: tl.tensor,
    labels: tl.tensor,
    hulls: tl.tensor,
    claims: tl.tensor,
    peaks: tl.tensor,
    point_count: tl.int32,
    classes: tl.int32,
    truth_count: tl.int32,
    are_logits: tl.int32,
    top_k: tl.int32,
    alpha: tl.float64,
    beta: tl.float64,
    min_side: tl.float64,
    enlarge_below: tl.float64,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    image, truth = slot // truth_count, slot % truth_count
    box, label, counts, region = _load_truths((boxes, labels, classes, min_side, enlarge_below), slot, slot >= 0)
    tl.store(_peaks_of(peaks, image, truth_count, truth_count), 1, (label < -1) | (label >= classes))
    if counts:
        outputs = scores, predicted, image, point_count, classes, are_logits, alpha, beta
        source = outputs, box, label, claims + image * point_count, truth
        _take_best(_read_candidates, _claim, source, (points, hulls, point_count), region, top_k)


@device_function
def _peaks_of(peaks: tl.tensor, image: tl.tensor, truth: tl.tensor, truth_count: tl.tensor) -> tl.tensor:
    return peaks + (image * (truth_count + 1) + truth) * 2


@device_function
def _raise_peaks(peaks: tl.tensor, metric: tl.tensor, overlap: tl.tensor, mask: tl.tensor) -> None:
    """The bits of floats without a sign rank as their values do, with NaN highest."""
    for term in tl.static_range(2):
        bits = (overlap if term else tl.exp(metric)).to(tl.float64).to(tl.int64, bitcast=True)
        tl.atomic_max(peaks + term, bits & ((1 << 63) - 1), mask, sem="relaxed")


@device_function
def _closest_truths(
    truths: tl.tuple, first: tl.tensor, truth_count: tl.tensor, hull: tl.tuple, place: tl.tuple, predicted: tl.tuple
) -> tl.tensor:
    """For each point: the truth of highest overlap among all whose candidate it is."""
    best, closest = tl.full(place[0].shape, -1, place[0].dtype), tl.full(place[0].shape, -1, tl.int32)
    start = 0
    while start < truth_count:
        screened = start + tl.arange(0, SCREENED)
        _boxes, _labels, counts, regions = _load_truths(truths, first + screened, screened < truth_count)
        is_near = counts & _reaches(regions, hull)
        truth = tl.min(tl.where(is_near, screened, truth_count), 0)
        while truth < truth_count:
            box, _label, _counts, region = _load_truths(truths, first + truth, truth >= 0)
            overlap = _overlap(predicted, box)
            overlap = tl.where(overlap == overlap, overlap, float("inf"))
            is_closer = _reaches(region, place) & (overlap > best)
            best, closest = tl.where(is_closer, overlap, best), tl.where(is_closer, truth, closest)
            truth = tl.min(tl.where(is_near & (screened > truth), screened, truth_count), 0)
        start += SCREENED
    return closest


@kernel(warps=4)
def _settle_claims(
    scores: Strided,
    predicted: Strided,
    points: tl.tensor,
    boxes: tl.tensor,
    labels: tl.tensor,
    hulls: tl.tensor,
    claims: tl.tensor,
    peaks: tl.tensor,
    owners: tl.tensor,
    matches: tl.tensor,
    fits: tl.tensor,
    point_count: tl.int32,
    classes: tl.int32,
    truth_count: tl.int32,
    are_logits: tl.int32,
    second_top_k: tl.int32,
    alpha: tl.float64,
    beta: tl.float64,
    min_side: tl.float64,
    enlarge_below: tl.float64,
) -> None:
    """Write each point's owner and fit. Without a second cut, that is its match."""
    image, point = image_and_block(tl.program_id(0), point_count, POINTS)
    mask, row = point < point_count, image * point_count + point
    claim = tl.load(claims + row, mask, 0)
    owner, is_contested = tl.where(claim > 0, claim - CLAIM, -1).to(tl.int32), claim >= 2 * CLAIM
    truths = boxes, labels, classes, min_side, enlarge_below
    if tl.max(is_contested.to(tl.int32), 0) != 0:
        hull = load_box(hulls + tl.min(point, 0) // POINTS * 4, image >= 0)
        own = load_strided_rows(predicted, image, point, point_count, is_contested, points.dtype.element_ty)
        place = _load_points(points, point, point_count)
        closest = _closest_truths(truths, image * truth_count, truth_count, hull, place, own)
        owner = tl.where(is_contested, closest, owner)
    box, label, _, _ = _load_truths(truths, image * truth_count + owner, owner >= 0)
    outputs = scores, predicted, image, point_count, classes, are_logits, alpha, beta
    metric, overlap = _fit(outputs, point, owner >= 0, box, label)
    tl.store(fits + row * 2, metric, mask)
    tl.store(fits + row * 2 + 1, overlap, mask)
    tl.store(owners + row, owner, mask)
    is_final = (owner >= 0) & (second_top_k == 0)
    tl.store(matches + row, tl.where(is_final, owner, -1), mask)
    _raise_peaks(_peaks_of(peaks, image, owner, truth_count), metric, overlap, is_final)


@device_function
def _read_owned(source: tl.tuple, point: tl.tensor, inside: tl.tensor) -> tl.tuple:
    owners, _, fits, _, truth = source
    is_owned = inside & (tl.load(owners + point, inside, -1) == truth)
    return tl.load(fits + point.to(tl.int64) * 2, is_owned), is_owned


@device_function
def _accept(source: tl.tuple, point: tl.tensor, mask: tl.tensor) -> None:
    _, matches, fits, peaks, truth = source
    tl.store(matches + point, truth, mask)
    fit = fits + point.to(tl.int64) * 2
    _raise_peaks(tl.broadcast_to(peaks, point.shape), tl.load(fit, mask), tl.load(fit + 1, mask), mask)


@kernel(warps=4)
def _cut_again(
    points: tl.tensor,
    boxes: tl.tensor,
    labels: tl.tensor,
    hulls: tl.tensor,
    peaks: tl.tensor,
    owners: tl.tensor,
    matches: tl.tensor,
    fits: tl.tensor,
    point_count: tl.int32,
    classes: tl.int32,
    truth_count: tl.int32,
    second_top_k: tl.int32,
    min_side: tl.float64,
    enlarge_below: tl.float64,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    image, truth = slot // truth_count, slot % truth_count
    _, _, counts, region = _load_truths((boxes, labels, classes, min_side, enlarge_below), slot, slot >= 0)
    if counts:
        first = image * point_count
        source = owners + first, matches + first, fits + first * 2, _peaks_of(peaks, image, truth, truth_count), truth
        _take_best(_read_owned, _accept, source, (points, hulls, point_count), region, second_top_k)


@device_function
def target_scores(
    found: tl.tuple, image: tl.tensor, row: tl.tensor, mask: tl.tensor, truth_count: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    """From the tensors of a `Found`. A bad label turns its image's targets NaN."""
    matches, fits, peaks = found
    dtype: tl.constexpr = fits.dtype.element_ty
    match = tl.load(matches + row, mask, -1)
    own = _peaks_of(peaks, image, match, truth_count)
    best_metric = tl.load(own, match >= 0, 0).to(tl.float64, bitcast=True).to(dtype)
    best_overlap = tl.load(own + 1, match >= 0, 0).to(tl.float64, bitcast=True).to(dtype)
    metric = tl.exp(tl.load(fits + row * 2, match >= 0, 0.0))
    target = divide(metric * best_overlap, best_metric + tl.full((), eps, dtype))
    has_bad_label = tl.load(_peaks_of(peaks, image, truth_count, truth_count)) != 0
    return tl.where(mask, target + tl.where(has_bad_label, float("nan"), 0.0), 0.0)


class Found(NamedTuple):
    """An assignment but for its targets.

    Attributes:
        matches: int64 `[B,A]`.
        fits: `[B,A,2]`: the logarithm of each positive's metric, and its overlap.
        peaks: int64 `[B,G+1,2]`: each truth's best metric and overlap, as the bits of a float64. The last row starts
            with whether the image has a bad label.
    """

    matches: Tensor
    fits: Tensor
    peaks: Tensor


def find_positives(
    scores: Tensor,
    are_logits: bool,
    predicted: Tensor,
    points: Tensor,
    boxes: Tensor,
    labels: Tensor,
    rule: reference.Rule,
) -> Found:
    (batch, count, classes), truth_count = scores.shape, labels.shape[1]
    points, boxes, labels = points.contiguous(), boxes.contiguous(), labels.contiguous()
    block_count, slots = blocks(count, POINTS), batch * truth_count
    hulls, claims = points.new_empty((block_count, 4)), labels.new_zeros((batch, count))
    owners, peaks = labels.new_empty((batch, count), dtype=torch.int32), labels.new_zeros((batch, truth_count + 1, 2))
    matches, fits = labels.new_empty((batch, count)), points.new_empty((batch, count, 2))
    tensors = scores, predicted, points, boxes, labels, hulls, claims, peaks
    sizes, sides, second_top_k = (count, classes, truth_count), (rule.min_side, rule.enlarge_below), rule.second_top_k

    _find_hulls(block_count, (points, hulls), count)
    _claim_points(slots, tensors, *sizes, int(are_logits), rule.top_k, rule.alpha, rule.beta, *sides)
    settings = int(are_logits), second_top_k or 0, rule.alpha, rule.beta, *sides
    _settle_claims(batch * block_count, (*tensors, owners, matches, fits), *sizes, *settings)
    if second_top_k:
        _cut_again(slots, (points, boxes, labels, hulls, peaks, owners, matches, fits), *sizes, second_top_k, *sides)
    return Found(matches, fits, peaks)
