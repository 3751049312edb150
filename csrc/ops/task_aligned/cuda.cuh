// Task-aligned assignment, with no matrix of truths by points.
//
// A tile is a warp's worth of consecutive points, and its hull rules it out for most truths. Each truth gets a block,
// which claims its best points. Each tile then gets a warp, which settles the points that several truths claimed. The
// second cut is the same selection again. Only integer maxima are atomic, so no result depends on timing.
#pragma once

#include "core/cuda/geometry.cuh"
#include "core/cuda/selection.cuh"
#include "ops/task_aligned/problem.h"

namespace fastdet::cuda {

constexpr int kWarpsPerBlock = kBlock / kWarp;
// A point's claim is a truth's column, or one of these.
constexpr int kUnclaimed = -1, kContested = INT32_MAX;

// The order keys of the best among a truth's positives.
struct TruthPeaks {
  unsigned long long metric, overlap;
};

template <class T>
struct Fit {
  T metric, overlap;
};

template <class T, class S>
struct AlignmentPlan : Alignment<T, S> {
  AlignmentPlan(Device& device, const Alignment<T, S>& alignment, Strided<const T, 3> predicted, int64_t* matches)
      : Alignment<T, S>(alignment),
        tiles(int(divide_up(alignment.point_count, kWarp))),
        predicted(predicted),
        matches(matches),
        hulls(device.allocate<Box<T>>(tiles)),
        claims(device.allocate<int>(rows())),
        fits(device.allocate<Fit<T>>(rows())),
        peaks(device.allocate<TruthPeaks>(truth_slots())),
        has_bad_label(device.allocate<int>(alignment.truths.batch)) {}

  FASTDET_INLINE int64_t rows() const { return this->truths.batch * this->point_count; }
  FASTDET_INLINE int64_t truth_slots() const { return this->truths.batch * this->truths.count; }

  // The point as a box, or one that no region reaches.
  __device__ Box<T> point_at(int point) const {
    if (point >= this->point_count) return nowhere<T>();
    const T x = this->points[point][0], y = this->points[point][1];
    return is_finite<T>({x, y, x, y}) ? Box<T>{x, y, x, y} : nowhere<T>();
  }

  __device__ Box<T> truth_at(int64_t image, int truth) const {
    return load_row<Box, T>(this->truths.boxes[image], truth);
  }

  __device__ MeasuredBox<T> predicted_at(int64_t image, int point) const {
    return measure_for_ciou(load_row<Box, T>(predicted[image], point));
  }

  __device__ Fit<T> fit(int64_t image, int point, const MeasuredBox<T>& truth, int64_t label) const {
    const T score = T(this->scores[image][point][label]), shared = overlap(predicted_at(image, point), truth);
    return {log_metric(*this, score, shared), shared};
  }

  // Makes the point a positive of the truth.
  __device__ void accept(int64_t image, int point, int truth) const {
    const int64_t row = image * this->point_count + point;
    TruthPeaks& own = peaks[image * this->truths.count + truth];
    matches[row] = truth;
    atomicMax(&own.metric, static_cast<unsigned long long>(order_key(fits[row].metric)));
    atomicMax(&own.overlap, static_cast<unsigned long long>(order_key(fits[row].overlap)));
  }

  // Once `assign` has run.
  __device__ T target(int64_t image, int64_t row) const {
    if (has_bad_label[image]) return T(NAN);
    if (matches[row] < 0) return 0;
    const TruthPeaks own = peaks[image * this->truths.count + matches[row]];
    return target_score(fits[row].metric, from_order_key<T>(OrderKey<T>(own.metric)),
                        from_order_key<T>(OrderKey<T>(own.overlap)), this->rule.eps);
  }

  int tiles;
  Strided<const T, 3> predicted;
  int64_t* matches;
  Box<T>* hulls;       // [tiles]
  int* claims;         // [batch, point_count]
  Fit<T>* fits;        // the same: with the truth whose claim has won
  TruthPeaks* peaks;   // [batch, truths]
  int* has_bad_label;  // [batch]
};

template <class T, class S>
__global__ void __launch_bounds__(kBlock) begin_alignment_kernel(AlignmentPlan<T, S> plan) {
  const int64_t index = global_thread();
  if (index < plan.rows()) plan.claims[index] = kUnclaimed;
  if (index < plan.truth_slots()) plan.peaks[index] = {};
  if (index < plan.truths.batch) plan.has_bad_label[index] = 0;
  if (index / kWarp >= plan.tiles) return;
  const Box<T> hull = warp_hull(plan.point_at(int(index)));
  if (lane() == 0) store(plan.hulls + index / kWarp, hull);
}

// A warp holds its best ranks so far, one to a lane, in order. Adds each lane's `rank` if it is among the `wanted`
// best.
template <class AnyRank>
__device__ inline void keep_best(AnyRank& kept, AnyRank rank, int wanted) {
  for (unsigned better = vote(rank > from_lane(kept, wanted - 1)); better; better &= better - 1) {
    const AnyRank entry = from_lane(rank, __ffs(better) - 1), ahead = from_lane(kept, larger(lane() - 1, 0));
    if (entry > kept) kept = lane() > 0 && entry > ahead ? ahead : entry;
  }
}

// With the whole block: calls `take(point)` once for each of the region's `count` points of highest `rank_at(point)`
// above 0. A pass over the region finds up to a warp's worth, so a larger count takes several.
template <class T, class S, class RankAt, class Take>
__device__ inline void take_best(const AlignmentPlan<T, S>& plan, const Box<T>& region, int64_t count, RankAt rank_at,
                                 Take take) {
  __shared__ Rank<T> finalists[kWarpsPerBlock][kWarp], last_taken;
  for (Rank<T> ceiling = ~Rank<T>(0);; ceiling = last_taken - 1) {
    const int wanted = int(smaller<int64_t>(count, kWarp));
    Rank<T> kept = 0;
    // Neighbouring tiles go to different warps.
    for (int first = warp(); first < plan.tiles; first += kBlock) {
      const int own = first + lane() * kWarpsPerBlock;
      for (unsigned near = vote(own < plan.tiles && reaches(region, load(plan.hulls + own))); near; near &= near - 1) {
        const int point = (first + (__ffs(near) - 1) * kWarpsPerBlock) * kWarp + lane();
        const Rank<T> rank = reaches(region, plan.point_at(point)) ? rank_at(point) : 0;
        keep_best<Rank<T>>(kept, rank <= ceiling ? rank : 0, wanted);
      }
    }
    finalists[warp()][lane()] = kept;
    __syncthreads();
    int place = wanted;
    if (kept != 0 && lane() < wanted) {
      place = 0;
      for (int other = 0; other < kWarpsPerBlock; ++other) {
        for (int slot = 0; slot < wanted; ++slot) place += finalists[other][slot] > kept;
      }
    }
    if (place < wanted) take(index_of(kept));
    if ((count -= wanted) == 0) return;
    if (place == wanted - 1) last_taken = kept;
    if (!__syncthreads_or(place == wanted - 1)) return;
  }
}

template <class T, class S>
__global__ void __launch_bounds__(kBlock) claim_points_kernel(AlignmentPlan<T, S> plan) {
  const int64_t image = blockIdx.x / unsigned(plan.truths.count);
  const int truth = int(blockIdx.x % unsigned(plan.truths.count));
  const int64_t label = plan.truths.labels[image][truth];
  const Box<T> box = plan.truth_at(image, truth);
  if (threadIdx.x == 0 && is_bad_label(label, plan.classes)) atomicMax(plan.has_bad_label + image, 1);
  if (!has_candidates(box, label, plan.classes)) return;
  const MeasuredBox<T> measured = measure_for_ciou(box);
  const auto rank_at = [&](int point) {
    const T metric = plan.fit(image, point, measured, label).metric;
    return metric == no_metric<T>() ? 0 : rank_of(metric, point);
  };
  take_best(plan, candidate_region(box, plan.rule), plan.rule.top_k, rank_at, [&](int point) {
    int* claim = plan.claims + image * plan.point_count + point;
    if (atomicMax(claim, truth) != kUnclaimed) atomicMax(claim, kContested);
  });
}

// With the whole warp: for each contested point, the truth of highest overlap among all whose candidate it is.
template <class T, class S>
__device__ inline int closest_truth(const AlignmentPlan<T, S>& plan, int64_t image, int point, bool is_contested) {
  const Box<T> place = is_contested ? plan.point_at(point) : nowhere<T>(), hull = warp_hull(place);
  const MeasuredBox<T> predicted = is_contested ? plan.predicted_at(image, point) : MeasuredBox<T>{};
  OrderKey<T> best = 0;
  int closest = kUnclaimed;
  for (int first = 0; first < plan.truths.count; first += kWarp) {
    const bool present = first + lane() < plan.truths.count;
    const Box<T> own = present ? plan.truth_at(image, first + lane()) : nowhere<T>();
    const bool counts = present && has_candidates(own, plan.truths.labels[image][first + lane()], plan.classes);
    for (unsigned near = vote(counts && reaches(candidate_region(own, plan.rule), hull)); near; near &= near - 1) {
      const int source = __ffs(near) - 1;
      const Box<T> truth = from_lane(own, source);
      if (!reaches(candidate_region(truth, plan.rule), place)) continue;
      const OrderKey<T> key = order_key(overlap(predicted, measure_for_ciou(truth)));
      if (key > best) best = key, closest = first + source;
    }
  }
  return closest;
}

template <class T, class S>
__global__ void __launch_bounds__(kBlock) settle_claims_kernel(AlignmentPlan<T, S> plan) {
  const int64_t task = global_thread() / kWarp, image = task / plan.tiles;
  if (image >= plan.truths.batch) return;
  const int point = int(task % plan.tiles) * kWarp + lane();
  const int64_t row = image * plan.point_count + point;
  int truth = point < plan.point_count ? plan.claims[row] : kUnclaimed;
  if (vote(truth == kContested)) {
    const int closest = closest_truth(plan, image, point, truth == kContested);
    if (truth == kContested) plan.claims[row] = truth = closest;
  }
  if (point < plan.point_count) plan.matches[row] = -1;
  if (truth == kUnclaimed) return;
  plan.fits[row] =
      plan.fit(image, point, measure_for_ciou(plan.truth_at(image, truth)), plan.truths.labels[image][truth]);
  if (plan.rule.second_top_k == 0) plan.accept(image, point, truth);
}

template <class T, class S>
__global__ void __launch_bounds__(kBlock) second_cut_kernel(AlignmentPlan<T, S> plan) {
  const int64_t image = blockIdx.x / unsigned(plan.truths.count), first = image * plan.point_count;
  const int truth = int(blockIdx.x % unsigned(plan.truths.count));
  const Box<T> box = plan.truth_at(image, truth);
  if (!has_candidates(box, plan.truths.labels[image][truth], plan.classes)) return;
  const auto rank_at = [&](int point) {
    return plan.claims[first + point] == truth ? rank_of(plan.fits[first + point].metric, point) : 0;
  };
  take_best(plan, candidate_region(box, plan.rule), plan.rule.second_top_k, rank_at,
            [&](int point) { plan.accept(image, point, truth); });
}

// Writes the matches, and leaves the targets to `plan.target`. There must be a point and an image.
template <class T, class S>
void assign(Device& device, const AlignmentPlan<T, S>& plan) {
  const int64_t slots = plan.truth_slots(), warps = plan.truths.batch * plan.tiles;
  device.launch(begin_alignment_kernel<T, S>, divide_up(larger(plan.rows(), slots), kBlock), kBlock, plan);
  device.launch(claim_points_kernel<T, S>, slots, kBlock, plan);
  device.launch(settle_claims_kernel<T, S>, divide_up(warps, kWarpsPerBlock), kBlock, plan);
  if (plan.rule.second_top_k > 0) device.launch(second_cut_kernel<T, S>, slots, kBlock, plan);
}

}  // namespace fastdet::cuda
