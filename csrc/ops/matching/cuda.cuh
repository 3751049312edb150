// Matching in two steps, with no IoU matrix.
//
// First each warp takes a segment of an image's priors, skips the truths that miss their hull, and records each prior's
// best truth and each truth's best prior in the segment. Then one block per image lets every truth claim its best
// prior. A truth that loses to a better claim rescans that one segment and claims its next best. Both sides rank pairs
// the same way, so this ends in exactly the greedy matching.
#pragma once

#include "core/cuda/anchor_tile.cuh"
#include "core/cuda/selection.cuh"
#include "ops/matching/problem.h"

namespace fastdet::cuda {

constexpr int kMaxSegments = 160;  // keeps the scratch memory linear in the truths

template <class T>
struct MatchPlan : Matching<T> {
  MatchPlan(Device& device, const Matching<T>& matching) : Matching<T>(matching) {
    const int64_t tiles = divide_up(matching.prior_count, kAnchorTile);
    const int64_t truths = matching.truths.batch * matching.truths.count;
    span = int(larger<int64_t>(divide_up(tiles, kMaxSegments), 1) * kAnchorTile);
    segments = int(divide_up(matching.prior_count, span));
    segment_bests = device.allocate<Rank<T>>(truths * (segments + 2));
    claims = segment_bests + truths * segments;
  }

  FASTDET_INLINE int64_t blocks() const { return divide_up(this->truths.batch * segments, kBlock / kWarp); }

  int span, segments;
  Rank<T>* segment_bests;  // [batch, truths, segments]: the best prior that has not yet turned the truth down
  Rank<T>* claims;         // [batch, 2, truths]: this round's and the next one's
};

template <class T>
__device__ inline Box<T> prior_box(const Matching<T>& matching, int prior) {
  return corners(load_row<Centred, T>(matching.priors, prior));
}

template <class T, class Index>
__device__ inline void match_tile(const MatchPlan<T>& plan, int64_t image, int segment, int first, Index* matches) {
  AnchorTile<T> tile(first, plan.prior_count, [&](int prior) { return prior_box(plan, prior); });
  for (int base = 0; base < plan.truths.count; base += kWarp) {
    Rank<T> own_best = 0;
    tile.meet(plan.truths, image, base, [&](int source, const T(&ious)[kAnchorsPerLane]) {
      T top = 0;
      int top_slot = 0;
#pragma unroll
      for (int slot = 0; slot < kAnchorsPerLane; ++slot) {
        if (ious[slot] > top) top = ious[slot], top_slot = slot;
      }
      const Rank<T> best = warp_best(top > 0 ? rank_of(top, first + top_slot * kWarp + lane()) : 0);
      if (lane() == source) own_best = best;
    });
    if (base + lane() < plan.truths.count) {
      Rank<T>& stored = plan.segment_bests[(image * plan.truths.count + base + lane()) * plan.segments + segment];
      stored = first == segment * plan.span ? own_best : larger(stored, own_best);
    }
  }
#pragma unroll
  for (int slot = 0; slot < kAnchorsPerLane; ++slot) {
    const int prior = first + slot * kWarp + lane();
    if (prior >= plan.prior_count) break;
    matches[image * plan.prior_count + prior] = tile.best_iou[slot] >= plan.iou_threshold ? tile.best_truth[slot] : -1;
  }
}

// The first step, for a grid of `plan.blocks()` blocks of kBlock threads.
template <class T, class Index>
__device__ inline void match_by_threshold(const MatchPlan<T>& plan, Index* matches) {
  const int64_t task = global_thread() / kWarp, image = task / plan.segments;
  if (image >= plan.truths.batch) return;
  const int segment = int(task % plan.segments);
  const int end = int(smaller(int64_t(segment + 1) * plan.span, plan.prior_count));
  for (int first = segment * plan.span; first < end; first += kAnchorTile) {
    match_tile(plan, image, segment, first, matches);
  }
}

// The truth's best prior after `refused`, or its very best if that is 0. The whole warp calls this.
template <class T>
__device__ inline Rank<T> next_claim(const MatchPlan<T>& plan, int64_t image, int truth, Rank<T> refused) {
  Rank<T>* bests = plan.segment_bests + (image * plan.truths.count + truth) * plan.segments;
  Rank<T> best = 0;
  if (refused) {
    const Box<T> box = load_row<Box, T>(plan.truths.boxes[image], truth);
    const int segment = index_of(refused) / plan.span;
    const int end = int(smaller(int64_t(segment + 1) * plan.span, plan.prior_count));
    for (int prior = segment * plan.span + lane(); prior < end; prior += kWarp) {
      const Box<T> other = prior_box(plan, prior);
      const T overlap = iou(box, area(box), other, area(other));
      if (overlap > 0 && rank_of(overlap, prior) < refused) best = larger(best, rank_of(overlap, prior));
    }
    best = warp_best(best);
    if (lane() == segment % kWarp) bests[segment] = best;  // the lane that reads it below
  }
  for (int segment = lane(); segment < plan.segments; segment += kWarp) best = larger(best, bests[segment]);
  return warp_best(best);
}

// The second step, for one block of kImageBlock threads per image.
template <class T, class Index>
__device__ inline void give_each_truth_a_prior(const MatchPlan<T>& plan, Index* matches) {
  const int count = int(plan.truths.count);
  const int64_t image = blockIdx.x;
  Rank<T>*claims = plan.claims + 2 * image * count, *next = claims + count;
  for (int truth = warp(); truth < count; truth += kImageBlock / kWarp) {
    const Rank<T> claim = next_claim(plan, image, truth, Rank<T>(0));
    if (lane() == 0) claims[truth] = claim;
  }
  for (bool moved = true; __syncthreads_or(moved);) {
    moved = false;
    for (int truth = warp(); truth < count; truth += kImageBlock / kWarp) {
      Rank<T> claim = claims[truth];
      bool beaten = false;
      for (int other_truth = lane(); claim && other_truth < count; other_truth += kWarp) {
        const Rank<T> other = claims[other_truth];
        beaten |= index_of(other) == index_of(claim) && (other > claim || (other == claim && other_truth < truth));
      }
      if (vote(beaten)) claim = next_claim(plan, image, truth, claim), moved = true;
      if (lane() == 0) next[truth] = claim;
    }
    Rank<T>* const previous = claims;
    claims = next;
    next = previous;
  }
  for (int truth = threadIdx.x; truth < count; truth += kImageBlock) {
    if (claims[truth]) matches[image * plan.prior_count + index_of(claims[truth])] = truth;
  }
}

}  // namespace fastdet::cuda
