// The softmax of rows of logits, straight from global memory.
//
// A row belongs to a group of neighbouring lanes, just wide enough for each lane to hold its columns in registers. So
// short rows waste few lanes, loads stay close together, and each logit is read once.
#pragma once

#include "collectives.cuh"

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

// The whole warp calls this. A group without a row passes 0 columns.
template <class T, class S>
__device__ inline Softmax<T> row_softmax(const S* row, int columns, int lanes) {
  const int first = lane() & (lanes - 1), rest = first + kColumnsPerLane * lanes;
  T held[kColumnsPerLane];
#pragma unroll
  for (int slot = 0; slot < kColumnsPerLane; ++slot) {
    held[slot] = first + slot * lanes < columns ? T(row[first + slot * lanes]) : -T(INFINITY);
  }
  T foreground = first == 0 ? -T(INFINITY) : held[0];
#pragma unroll
  for (int slot = 1; slot < kColumnsPerLane; ++slot) foreground = larger(foreground, held[slot]);
  for (int column = rest; column < columns; column += lanes) foreground = larger(foreground, T(row[column]));
  const T peak = warp_max(larger(foreground, held[0]), lanes);
  T sum = 0;
#pragma unroll
  for (int slot = 0; slot < kColumnsPerLane; ++slot) sum += exponential(held[slot] - peak);
  for (int column = rest; column < columns; column += lanes) sum += exponential(T(row[column]) - peak);
  return {peak, warp_sum(sum, lanes), foreground};
}

}  // namespace fastdet::cuda
