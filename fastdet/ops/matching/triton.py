"""Which truth each prior learns, without an IoU matrix.

One launch finds every prior's best truth and, in other programs, every truth's best prior. A second, with a program
per image, gives each truth its prior. Where several want the same one, the losers search again and may displace weaker
owners. Both sides rank pairs by the same IoU, so this deferred acceptance ends at the greedy answer.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.checks import MAX_SIZE
from fastdet.ops.core.triton.box_math import area, corners, iou, is_object, load_box, load_rows
from fastdet.ops.core.triton.launch import blocks, device_function, image_and_block, kernel

PRIORS = tl.constexpr(512)
# A search after a lost claim has a whole multiprocessor to itself.
SEARCH_PRIORS = tl.constexpr(2048)
TRUTHS = tl.constexpr(64)
NO_PRIOR = tl.constexpr(MAX_SIZE)


@device_function
def _mark(value: tl.tensor) -> tl.tensor:
    """While claims are being settled, an owned prior's match is its truth's mark. The mark of a mark is the truth."""
    return -2 - value


@device_function
def _best_prior(
    truth: tl.tuple, priors: tl.tensor, prior_count: tl.tensor, claims: tl.tuple, block: tl.constexpr
) -> tl.tuple:
    """The highest IoU with the truth, and the first prior that has it. With `claims`, of the priors that it can win."""
    truth_area = area(truth)
    best = tl.full((block,), 0, truth_area.dtype)
    best_index = tl.full((block,), 0, tl.int32)
    start = 0
    while start < prior_count:
        index = start + tl.arange(0, block)
        mask = index < prior_count
        prior = corners(load_rows(priors, index, mask, truth_area.dtype))
        overlap = iou(truth, truth_area, prior, area(prior))
        better = mask & (overlap > best)
        if claims is not None:
            matches, wanted_ious, column = claims
            owner = _mark(tl.load(matches + index, mask, -1))
            held = tl.load(wanted_ious + owner, owner >= 0, 0.0)
            better &= (overlap > held) | ((overlap == held) & (column < owner))
        best = tl.where(better, overlap, best)
        best_index = tl.where(better, index, best_index)
        start += block
    highest = tl.max(best, 0)
    return highest, tl.min(tl.where(best == highest, best_index, NO_PRIOR), 0)


@kernel(warps=4)
def _find_favourites(
    priors: tl.tensor,
    boxes: tl.tensor,
    labels: tl.tensor,
    matches: tl.tensor,
    wanted_ious: tl.tensor,
    wanted_priors: tl.tensor,
    prior_count: tl.int32,
    truth_count: tl.int32,
    all_truths: tl.int32,
    iou_threshold: tl.float64,
) -> None:
    dtype: tl.constexpr = priors.dtype.element_ty
    if tl.program_id(0) < all_truths:
        slot = tl.program_id(0).to(tl.int64)
        truth = load_box(boxes + slot * 4, True)
        searched = tl.where(is_object(truth, tl.load(labels + slot)), prior_count, 0)
        highest, favourite = _best_prior(truth, priors, searched, None, PRIORS)
        tl.store(wanted_ious + slot, highest)
        tl.store(wanted_priors + slot, favourite)
    else:
        image, index = image_and_block(tl.program_id(0) - all_truths, prior_count, PRIORS)
        prior = corners(load_rows(priors, index, index < prior_count, dtype))
        prior_area = area(prior)
        best = tl.full((PRIORS,), -1, dtype)
        best_column = tl.full((PRIORS,), -1, tl.int32)
        column = 0
        while column < truth_count:
            box = load_box(boxes + (image * truth_count + column) * 4, True)
            if is_object(box, tl.load(labels + image * truth_count + column)):
                overlap = iou(box, area(box), prior, prior_area)
                best_column = tl.where(overlap > best, column, best_column)
                best = tl.maximum(overlap, best)
            column += 1
        match = tl.where(best >= tl.full((), iou_threshold, dtype), best_column, -1)
        tl.store(matches + image * prior_count + index, match, index < prior_count)


@device_function
def _load_wishes(wishes: tl.tuple, start: tl.tensor) -> tl.tuple:
    """A block of truths' columns, with the IoU and index of the prior that each wants. An IoU of 0 means none."""
    wanted_ious, wanted_priors, truth_count = wishes
    column = start + tl.arange(0, TRUTHS)
    mask = column < truth_count
    return column, tl.load(wanted_ious + column, mask, 0.0), tl.load(wanted_priors + column, mask, 0)


@device_function
def _grant_strongest_claims(matches: tl.tensor, wishes: tl.tuple) -> None:
    start = 0
    while start < wishes[2]:
        column, overlap, prior = _load_wishes(wishes, start)
        beaten = tl.full((TRUTHS, TRUTHS), 0, tl.int32)
        rival_start = 0
        while rival_start < wishes[2]:
            rival, rival_overlap, rival_prior = _load_wishes(wishes, rival_start)
            stronger = (rival_overlap[:, None] > overlap) | (
                (rival_overlap[:, None] == overlap) & (rival[:, None] < column)
            )
            beaten |= (stronger & (rival_prior[:, None] == prior)).to(tl.int32)
            rival_start += TRUTHS
        tl.store(matches + prior, _mark(column), (overlap > 0) & (tl.max(beaten, 0) == 0))
        start += TRUTHS


@device_function
def _first_loser(matches: tl.tensor, wishes: tl.tuple, start: tl.tensor) -> tl.tensor:
    """The first truth in this block that does not own the prior that it wants, or the number of truths."""
    column, overlap, prior = _load_wishes(wishes, start)
    lost = (overlap > 0) & (tl.load(matches + prior, overlap > 0, 0) != _mark(column))
    return tl.min(tl.where(lost, column, wishes[2]), 0)


@kernel(warps=16)
def _settle_claims(
    priors: tl.tensor,
    boxes: tl.tensor,
    matches: tl.tensor,
    wanted_ious: tl.tensor,
    wanted_priors: tl.tensor,
    prior_count: tl.int32,
    truth_count: tl.int32,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    boxes += image * truth_count * 4
    matches += image * prior_count
    wanted_ious += image * truth_count
    wanted_priors += image * truth_count
    wishes = (wanted_ious, wanted_priors, truth_count)
    _grant_strongest_claims(matches, wishes)
    tl.debug_barrier()

    start = 0
    while start < truth_count:
        seeker = _first_loser(matches, wishes, start)
        if seeker == truth_count:
            start += TRUTHS
        while (seeker >= 0) & (seeker < truth_count):
            truth = load_box(boxes + seeker.to(tl.int64) * 4, True)
            highest, won = _best_prior(truth, priors, prior_count, (matches, wanted_ious, seeker), SEARCH_PRIORS)
            displaced = _mark(tl.load(matches + won, highest > 0, -1)).to(tl.int32)
            tl.debug_barrier()
            tl.store(wanted_ious + seeker, highest)
            tl.store(wanted_priors + seeker, won)
            tl.store(matches + won, _mark(seeker), highest > 0)
            tl.debug_barrier()
            seeker = displaced
    tl.debug_barrier()

    start = 0
    while start < truth_count:
        column, overlap, prior = _load_wishes(wishes, start)
        tl.store(matches + prior, column, overlap > 0)
        start += TRUTHS


def find_matches(priors: Tensor, boxes: Tensor, labels: Tensor, iou_threshold: float, dtype: torch.dtype) -> Tensor:
    (batch, truth_count), prior_count = labels.shape, priors.shape[0]
    all_truths = batch * truth_count
    matches = labels.new_empty((batch, prior_count), dtype=dtype)
    wishes = boxes.new_empty(all_truths), labels.new_empty(all_truths, dtype=torch.int32)
    programs = all_truths + batch * blocks(prior_count, PRIORS)
    _find_favourites(
        programs, (priors, boxes, labels, matches, *wishes), prior_count, truth_count, all_truths, iou_threshold
    )
    _settle_claims(batch, (priors, boxes, matches, *wishes), prior_count, truth_count)
    return matches


def match_priors(priors: Tensor, boxes: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    return find_matches(priors, boxes, labels, iou_threshold, torch.int64)
