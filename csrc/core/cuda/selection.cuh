// Picking and ordering the best of many values within one block of kImageBlock threads.
//
// A value and its index pack into a unique integer rank, so ties need no further thought. A radix select then finds
// the cut below the best k in two or three passes, without moving anything.
#pragma once

#include "core/cuda/collectives.cuh"

namespace fastdet::cuda {

// Higher is better, and 0 stands for nothing.
template <class T>
using Rank = std::conditional_t<sizeof(T) == 4, unsigned long long, unsigned __int128>;

template <class T>
__device__ inline Rank<T> rank_of(T value, int index) {
  return Rank<T>(order_key(value)) << 32 | ~unsigned(index);
}

template <class AnyRank>
__device__ inline int index_of(AnyRank rank) {
  return int(~unsigned(rank));
}

template <class T>
__device__ inline T value_of(Rank<T> rank) {
  return from_order_key<T>(OrderKey<T>(rank >> 32));
}

template <class AnyRank>
__device__ inline AnyRank warp_best(AnyRank rank) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(AnyRank) == 8) {
    const unsigned own = unsigned(rank >> 32), high = __reduce_max_sync(kAllLanes, own);
    return AnyRank(high) << 32 | __reduce_max_sync(kAllLanes, own == high ? unsigned(rank) : 0);
  }
#endif
  return warp_max(rank);
}

// Calls `use(index, fetch(index))` for the block's share of `count` items, with several fetches in flight.
template <class Fetch, class Use>
__device__ inline void for_each_item(int count, Fetch fetch, Use use) {
  constexpr int kInFlight = 5;  // two rounds cover SSD300's priors
  for (int first = threadIdx.x; first < count; first += kInFlight * kImageBlock) {
    decltype(fetch(0)) items[kInFlight];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) items[step] = fetch(smaller(first + step * kImageBlock, count - 1));
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      if (first + step * kImageBlock < count) use(first + step * kImageBlock, items[step]);
    }
  }
}

// A cut that between `least` and `most` of the ranks reach. Needs 1 <= least <= most < the number of ranks above 0.
template <class T, class RankAt>
__device__ Rank<T> find_cut(int count, RankAt rank_at, int least, int most) {
  constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
  static_assert(kBins == 2 * kImageBlock, "each thread scans two bins");
  __shared__ int histogram[kBins], cut_digit, above_cut;
  const int high = kBins - 1 - 2 * threadIdx.x, low = high - 1;
  Rank<T> prefix = 0, prefix_bits = 0;
  for (int bits_left = 8 * sizeof(T) + 32;;) {
    const int shift = larger(bits_left - kDigitBits, 0), digit_mask = (1 << (bits_left - shift)) - 1;
    histogram[high] = histogram[low] = 0;
    __syncthreads();
    for_each_item(count, rank_at, [&](int, Rank<T> rank) {
      if (rank != 0 && (rank & prefix_bits) == prefix) atomicAdd(&histogram[int(rank >> shift) & digit_mask], 1);
    });
    __syncthreads();
    const int in_high = histogram[high], in_both = in_high + histogram[low], above = block_scan(in_both).before;
    if (above <= most && most < above + in_both) {
      const bool high_fits = above + in_high <= most;
      cut_digit = high_fits ? low : high;
      above_cut = high_fits ? above + in_high : above;
    }
    __syncthreads();
    if (above_cut >= least) return prefix | Rank<T>(cut_digit + 1) << shift;
    prefix |= Rank<T>(cut_digit) << shift;
    prefix_bits |= Rank<T>(digit_mask) << shift;
    least -= above_cut;
    most -= above_cut;
    bits_left = shift;
  }
}

// Bitonic sort of one rank per thread, best first. Threads from `count` on must hold 0.
template <class AnyRank>
__device__ AnyRank block_sort(AnyRank rank, int count, AnyRank* shared) {
  const int self = threadIdx.x;
  for (int run = 2; run < 2 * count; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      AnyRank other;
      if (distance < kWarp) {
        other = from_partner(rank, distance);
      } else {
        shared[self] = rank;
        __syncthreads();
        other = shared[self ^ distance];
        __syncthreads();
      }
      const bool takes_better = ((self & run) == 0) == ((self & distance) == 0);
      if ((other > rank) == takes_better) rank = other;
    }
  }
  return rank;
}

}  // namespace fastdet::cuda
