// The first half of detection: one pass over the scores lists each image's candidates as ranks, in no particular order.
#pragma once

#include "core/cuda/selection.cuh"
#include "core/cuda/softmax.cuh"
#include "ops/detection/problem.h"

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

// A score, and its row * classes + class.
template <class T>
struct IndexedScore {
  T score;
  int index;
};

// `source.score(image, position)` gives each of an image's scores once, best in the order in which they lie in memory.
template <class T, class Source>
__global__ void __launch_bounds__(kBlock)
    score_candidates_kernel(Source source, int scores, int tiles, T threshold, CandidateLists<T> lists) {
  const int64_t image = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * kBlock * kScoresPerThread + threadIdx.x;
  Rank<T> found[kScoresPerThread];
#pragma unroll
  for (int step = 0; step < kScoresPerThread; ++step) {
    const int position = first + step * kBlock;
    const auto [score, index] = source.score(image, smaller(position, scores - 1));
    found[step] = position < scores && score > threshold ? rank_of(score, index) : 0;
  }
  lists.append(image, found);
}

}  // namespace fastdet::cuda
