"""Which truth each prior learns, without an IoU matrix.

One launch finds every prior's best truth and, in other programs, every truth's best prior. A second, with a program
per image, gives each truth its prior. Where several propose to the same one, those rejected search again and may
displace weaker owners. Both sides rank pairs by the same IoU, so this deferred acceptance (Gale and Shapley) ends at
the greedy answer.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.core.checks import MAX_SIZE
from fastdet.ops.core.triton.box_math import area, corners, iou, is_object, load_box, load_rows
from fastdet.ops.core.triton.launch import blocks, device_function, image_and_block, kernel

PRIORS = tl.constexpr(512)
# A search after a rejection has a whole multiprocessor to itself.
SEARCH_PRIORS = tl.constexpr(2048)
TRUTHS = tl.constexpr(64)
NO_PRIOR = tl.constexpr(MAX_SIZE)


@device_function
def _mark(value: tl.tensor) -> tl.tensor:
    """Until all proposals are resolved, an owned prior's match is its truth's mark. The mark of a mark is the truth."""
    return -2 - value


@device_function
def _best_prior(
    truth: tl.tuple, priors: tl.tensor, prior_count: tl.tensor, owners: tl.tuple, block: tl.constexpr
) -> tl.tuple:
    """The highest IoU with the truth, and the first prior that has it. With `owners`, of the priors that it can win."""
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
        if owners is not None:
            matches, proposed_ious, column = owners
            owner = _mark(tl.load(matches + index, mask, -1))
            held = tl.load(proposed_ious + owner, owner >= 0, 0.0)
            better &= (overlap > held) | ((overlap == held) & (column < owner))
        best = tl.where(better, overlap, best)
        best_index = tl.where(better, index, best_index)
        start += block
    highest = tl.max(best, 0)
    return highest, tl.min(tl.where(best == highest, best_index, NO_PRIOR), 0)


@kernel(warps=4)
def _find_best_pairs(
    priors: tl.tensor,
    boxes: tl.tensor,
    labels: tl.tensor,
    matches: tl.tensor,
    proposed_ious: tl.tensor,
    proposed_priors: tl.tensor,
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
        highest, best_prior = _best_prior(truth, priors, searched, None, PRIORS)
        tl.store(proposed_ious + slot, highest)
        tl.store(proposed_priors + slot, best_prior)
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
def _load_proposals(proposals: tl.tuple, start: tl.tensor) -> tl.tuple:
    """A block of truths' columns, with the IoU and index of the prior that each proposes to. An IoU of 0 means none."""
    proposed_ious, proposed_priors, truth_count = proposals
    column = start + tl.arange(0, TRUTHS)
    mask = column < truth_count
    return column, tl.load(proposed_ious + column, mask, 0.0), tl.load(proposed_priors + column, mask, 0)


@device_function
def _accept_best_proposals(matches: tl.tensor, proposals: tl.tuple) -> None:
    start = 0
    while start < proposals[2]:
        column, overlap, prior = _load_proposals(proposals, start)
        rejected = tl.full((TRUTHS, TRUTHS), 0, tl.int32)
        other_start = 0
        while other_start < proposals[2]:
            other, other_overlap, other_prior = _load_proposals(proposals, other_start)
            stronger = (other_overlap[:, None] > overlap) | (
                (other_overlap[:, None] == overlap) & (other[:, None] < column)
            )
            rejected |= (stronger & (other_prior[:, None] == prior)).to(tl.int32)
            other_start += TRUTHS
        tl.store(matches + prior, _mark(column), (overlap > 0) & (tl.max(rejected, 0) == 0))
        start += TRUTHS


@device_function
def _first_rejected(matches: tl.tensor, proposals: tl.tuple, start: tl.tensor) -> tl.tensor:
    """The first truth in this block that does not own the prior that it proposes to, or the number of truths."""
    column, overlap, prior = _load_proposals(proposals, start)
    lost = (overlap > 0) & (tl.load(matches + prior, overlap > 0, 0) != _mark(column))
    return tl.min(tl.where(lost, column, proposals[2]), 0)


@kernel(warps=16)
def _resolve_proposals(
    priors: tl.tensor,
    boxes: tl.tensor,
    matches: tl.tensor,
    proposed_ious: tl.tensor,
    proposed_priors: tl.tensor,
    prior_count: tl.int32,
    truth_count: tl.int32,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    boxes += image * truth_count * 4
    matches += image * prior_count
    proposed_ious += image * truth_count
    proposed_priors += image * truth_count
    proposals = (proposed_ious, proposed_priors, truth_count)
    _accept_best_proposals(matches, proposals)
    tl.debug_barrier()

    start = 0
    while start < truth_count:
        proposer = _first_rejected(matches, proposals, start)
        if proposer == truth_count:
            start += TRUTHS
        while (proposer >= 0) & (proposer < truth_count):
            truth = load_box(boxes + proposer.to(tl.int64) * 4, True)
            highest, won = _best_prior(truth, priors, prior_count, (matches, proposed_ious, proposer), SEARCH_PRIORS)
            displaced = _mark(tl.load(matches + won, highest > 0, -1)).to(tl.int32)
            tl.debug_barrier()
            tl.store(proposed_ious + proposer, highest)
            tl.store(proposed_priors + proposer, won)
            tl.store(matches + won, _mark(proposer), highest > 0)
            tl.debug_barrier()
            proposer = displaced
    tl.debug_barrier()

    start = 0
    while start < truth_count:
        column, overlap, prior = _load_proposals(proposals, start)
        tl.store(matches + prior, column, overlap > 0)
        start += TRUTHS


def find_matches(priors: Tensor, boxes: Tensor, labels: Tensor, iou_threshold: float, dtype: torch.dtype) -> Tensor:
    (batch, truth_count), prior_count = labels.shape, priors.shape[0]
    all_truths = batch * truth_count
    matches = labels.new_empty((batch, prior_count), dtype=dtype)
    proposals = boxes.new_empty(all_truths), labels.new_empty(all_truths, dtype=torch.int32)
    programs = all_truths + batch * blocks(prior_count, PRIORS)
    _find_best_pairs(
        programs, (priors, boxes, labels, matches, *proposals), prior_count, truth_count, all_truths, iou_threshold
    )
    _resolve_proposals(batch, (priors, boxes, matches, *proposals), prior_count, truth_count)
    return matches


def match_priors(priors: Tensor, boxes: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    return find_matches(priors, boxes, labels, iou_threshold, torch.int64)
