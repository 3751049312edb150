// The softmax of rows of logits, straight from global memory.
//
// A row belongs to a group of neighbouring lanes, just wide enough for each lane to hold its columns in registers. So
// short rows waste few lanes, loads stay close together, and each logit is read once.
#pragma once

#include "core/cuda/collectives.cuh"

namespace fastdet::cuda {

constexpr int kColumnsPerLane = 8;

// The lanes that share a row: a power of two.
inline int lanes_per_row(int64_t columns) {
  int lanes = 1;
  while (lanes < kWarp && lanes * kColumnsPerLane < columns) lanes *= 2;
  return lanes;
}

template <class T>
struct Softmax {
  T peak, sum;        // of the whole row
  T best_foreground;  // of this lane's columns only

  __device__ T probability(T logit) const { return exponential(logit - peak) / sum; }
};

// A lane's share of the columns from `base` on. All its loads are in flight together; missing columns read as -inf.
template <class T>
struct HeldLogits {
  template <class S>
  __device__ HeldLogits(Strided<const S, 1> row, int columns, int lanes, int base)
      : first(base + (lane() & (lanes - 1))), step(lanes) {
    const Strided<const S, 1> own{row.from(first).data, {row.strides[0] * lanes}};
#pragma unroll
    for (int slot = 0; slot < kColumnsPerLane; ++slot) {
      values[slot] = column(slot) < columns ? T(own[slot]) : -T(INFINITY);
    }
  }

  __device__ int column(int slot) const { return first + slot * step; }

  __device__ T best_foreground() const {
    T best = first == 0 ? -T(INFINITY) : values[0];
#pragma unroll
    for (int slot = 1; slot < kColumnsPerLane; ++slot) best = larger(best, values[slot]);
    return best;
  }

  __device__ T sum_of_exponentials(T peak) const {
    T sum = 0;
    for (const T value : values) sum += exponential(value - peak);
    return sum;
  }

  int first, step;
  T values[kColumnsPerLane];
};

// The whole warp calls this. A group without a row passes 0 columns.
template <class T, class S>
__device__ inline Softmax<T> row_softmax(Strided<const S, 1> row, int columns, int lanes) {
  const int span = kColumnsPerLane * lanes;
  const HeldLogits<T> held(row, columns, lanes, 0);
  T foreground = held.best_foreground();
#pragma unroll 1
  for (int base = span; base < columns; base += span) {
    foreground = larger(foreground, HeldLogits<T>(row, columns, lanes, base).best_foreground());
  }
  const T peak = warp_max(larger(foreground, held.values[0]), lanes);
  T sum = held.sum_of_exponentials(peak);
#pragma unroll 1
  for (int base = span; base < columns; base += span) {
    sum += HeldLogits<T>(row, columns, lanes, base).sum_of_exponentials(peak);
  }
  return {peak, warp_sum(sum, lanes), foreground};
}

}  // namespace fastdet::cuda
