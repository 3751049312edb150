// The first half of detection: one pass over the scores lists each image's candidates as ranks, in no particular order.
#pragma once

#include "selection.cuh"
#include "softmax.cuh"

namespace fastdet::cuda {

template <class T>
struct CandidateLists {
  // An image's counters are its list's length, then one per class for `top_k`. Whole cache lines keep images apart.
  static constexpr int kCountersPerLine = 32;

  CandidateLists(Device& device, int64_t batch, int64_t longest, int64_t class_counters)
      : room(longest),
        counters_per_image(divide_up(1 + class_counters, kCountersPerLine) * kCountersPerLine),
        ranks(device.allocate<Rank<T>>(batch * room)),
        counters(device.allocate_zeros<int>(batch * counters_per_image)) {}

  // The whole warp calls this, and spends one atomic.
  template <int kCount>
  __device__ void append(int64_t image, const Rank<T> (&found)[kCount]) const {
    int own = 0;
    for (const Rank<T> rank : found) own += rank != 0;
    if (!vote(own)) return;
    const Scan scan = warp_scan(own);
    int* length = counters + image * counters_per_image;
    int position = from_lane(lane() == 0 ? atomicAdd(length, scan.total) : 0, 0) + scan.before;
    for (const Rank<T> rank : found) {
      if (rank != 0 && position < room) ranks[image * room + position++] = rank;
    }
  }

  int64_t room, counters_per_image;
  Rank<T>* ranks;  // [batch, room]; the index in a rank is row * classes + class
  int* counters;
};

constexpr int kScoresPerThread = 8;

template <class T, class Source>
__global__ void __launch_bounds__(kBlock)
    score_candidates_kernel(Source source, int scores, int tiles, T threshold, CandidateLists<T> lists) {
  const int64_t image = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * kBlock * kScoresPerThread + threadIdx.x;
  Rank<T> found[kScoresPerThread];
#pragma unroll
  for (int step = 0; step < kScoresPerThread; ++step) {
    const int index = first + step * kBlock;
    const T score = source.score(image, smaller(index, scores - 1));
    found[step] = index < scores && score > threshold ? rank_of(score, index) : 0;
  }
  lists.append(image, found);
}

template <class T, class S>
__global__ void __launch_bounds__(kBlock)
    softmax_candidates_kernel(SsdOutputs<T, S> outputs, int lanes, int tiles, T threshold, CandidateLists<T> lists) {
  // Keeps the test that skips a division on the safe side of its rounding.
  constexpr double kMargin = 1.001;
  const int64_t image = blockIdx.x / tiles;
  const int row = int((int64_t(blockIdx.x % tiles) * kBlock + threadIdx.x) >> (__ffs(lanes) - 1));
  const int columns = int(outputs.columns), own_columns = row < outputs.prior_count ? columns : 0;
  const S* logits = outputs.logits + (image * outputs.prior_count + row) * own_columns;
  const Softmax<T> softmax = row_softmax<T>(logits, own_columns, lanes);
  const auto may_pass = [&](T logit) {
    return exponential(logit - softmax.peak) * T(kMargin) >= threshold * softmax.sum;
  };
  const bool promising = may_pass(softmax.best_foreground);
  if (!vote(promising)) return;

  for (int base = 0; base < columns; base += kColumnsPerLane * lanes) {
    const HeldLogits<T> held(logits, promising ? own_columns : 0, lanes, base);
    Rank<T> found[kColumnsPerLane] = {};
#pragma unroll
    for (int slot = 0; slot < kColumnsPerLane; ++slot) {
      const int column = held.column(slot);
      if (!promising || column == 0 || column >= own_columns || !may_pass(held.values[slot])) continue;
      const T score = softmax.probability(held.values[slot]);
      if (score > threshold) found[slot] = rank_of(score, row * (columns - 1) + column - 1);
    }
    lists.append(image, found);
  }
}

}  // namespace fastdet::cuda
