"""The first step of detection: listing each image's row-class pairs that score above the threshold.

A program counts the candidates in its block of rows, reserves room for them with one integer atomic, and writes their
keys and positions (`row * classes + class`). The lists are in no particular order. Only rows that have a candidate get
their box decoded.
"""

import triton.language as tl

from fastdet.ops.core.triton.box_math import decode, divide, load_rows, load_strided_rows, store_rows
from fastdet.ops.core.triton.launch import device_function, image_and_block, kernel
from fastdet.ops.core.triton.ranking import rank_key
from fastdet.ops.core.triton.softmax import COLUMNS, softmax_terms
from fastdet.ops.core.triton.strides import Strided, load_columns, locate_rows

ROWS = tl.constexpr(128)


@device_function
def list_block(
    score: tl.constexpr, source: tl.tuple, block: tl.tuple, lists: tl.tuple, classes: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """Append the candidates among `score(source, class, mask)` to the image's list, and return which rows have any."""
    image, row, mask = block
    keys, positions, counters, list_length = lists
    lanes = tl.arange(0, COLUMNS)[None, :]
    found = tl.full((ROWS, COLUMNS), 0, tl.int32)
    start = 0
    while start < classes:
        inside = mask[:, None] & (lanes < classes - start)
        found += (inside & (score(source, start + lanes, inside) > threshold)).to(tl.int32)
        start += COLUMNS
    in_row = tl.sum(found, 1)
    in_block = tl.sum(in_row, 0)
    if in_block > 0:
        reserved = tl.atomic_add(counters + image * (classes + 1), in_block, sem="relaxed")
        place = (reserved + tl.cumsum(in_row, 0) - in_row)[:, None] + tl.cumsum(found, 1) - found
        start = 0
        while start < classes:
            wanted = (found > 0) & (lanes < classes - start)
            value = score(source, start + lanes, wanted)
            passing = wanted & (value > threshold)
            tl.store(keys + image * list_length + place, rank_key(value), passing)
            tl.store(positions + image * list_length + place, row[:, None] * classes + start + lanes, passing)
            place += passing.to(tl.int32)
            start += COLUMNS
    return in_row > 0


@device_function
def _given_score(source: tl.tuple, label: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value = load_columns(source, label, mask)
    return value.to(tl.float64 if value.dtype == tl.float64 else tl.float32)


@kernel(warps=4)
def list_scores(
    scores: Strided,
    keys: tl.tensor,
    positions: tl.tensor,
    counters: tl.tensor,
    list_length: tl.int64,
    rows: tl.int32,
    classes: tl.int32,
    score_threshold: tl.float64,
) -> None:
    threshold = tl.full((), score_threshold, tl.float64 if scores[0].dtype.element_ty == tl.float64 else tl.float32)
    image, row = image_and_block(tl.program_id(0), rows, ROWS)
    source, lists = locate_rows(scores, image, row, rows, classes), (keys, positions, counters, list_length)
    list_block(_given_score, source, (image, row, row < rows), lists, classes, threshold)


@kernel(warps=4)
def list_best_scores(
    scores: Strided,
    keys: tl.tensor,
    positions: tl.tensor,
    counters: tl.tensor,
    list_length: tl.int64,
    rows: tl.int32,
    classes: tl.int32,
    score_threshold: tl.float64,
) -> None:
    """`list_scores` for each row's first highest score alone."""
    dtype: tl.constexpr = tl.float64 if scores[0].dtype.element_ty == tl.float64 else tl.float32
    image, row = image_and_block(tl.program_id(0), rows, ROWS)
    source = locate_rows(scores, image, row, rows, classes)
    best, labels = tl.full((ROWS, COLUMNS), float("-inf"), dtype), tl.full((ROWS, COLUMNS), 0, tl.int32)
    start = 0
    while start < classes:
        label = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows)[:, None] & (label < classes)
        score = _given_score(source, label, inside)
        labels = tl.where(inside & (score > best), label, labels)
        best = tl.where(inside & (score > best), score, best)
        start += COLUMNS
    highest = tl.max(best, 1)
    position = row * classes + tl.min(tl.where(best == highest[:, None], labels, classes), 1)
    passing = (highest > tl.full((), score_threshold, dtype)).to(tl.int32)
    if tl.max(passing, 0) > 0:
        reserved = tl.atomic_add(counters + image * (classes + 1), tl.sum(passing, 0), sem="relaxed")
        place = image * list_length + (reserved + tl.cumsum(passing, 0) - 1)
        tl.store(keys + place, rank_key(highest), passing != 0)
        tl.store(positions + place, position, passing != 0)


@device_function
def _softmax_score(source: tl.tuple, label: tl.tensor, mask: tl.tensor) -> tl.tensor:
    logits, peak, reciprocal = source
    return tl.exp(load_columns(logits, 1 + label, mask).to(peak.dtype) - peak[:, None]) * reciprocal[:, None]


@kernel(warps=4)
def list_ssd(
    offsets: Strided,
    logits: Strided,
    priors: tl.tensor,
    boxes: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    counters: tl.tensor,
    list_length: tl.int64,
    rows: tl.int32,
    classes: tl.int32,
    score_threshold: tl.float64,
    centre_variance: tl.float64,
    size_variance: tl.float64,
) -> None:
    dtype: tl.constexpr = priors.dtype.element_ty
    image, row = image_and_block(tl.program_id(0), rows, ROWS)
    located = locate_rows(logits, image, row, rows, classes + 1)
    peak, total = softmax_terms(located, row < rows, classes + 1, dtype)
    source, lists = (located, peak, divide(tl.full((), 1, dtype), total)), (keys, positions, counters, list_length)
    threshold = tl.full((), score_threshold, dtype)
    listed = list_block(_softmax_score, source, (image, row, row < rows), lists, classes, threshold)
    shifts = load_strided_rows(offsets, image, row, rows, listed, dtype)
    prior = load_rows(priors, row, listed, dtype)
    store_rows(boxes, image * rows + row, decode(shifts, prior, (centre_variance, size_variance)), listed)
