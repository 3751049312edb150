// Reductions and scans over a warp or a block. Every thread of the warp or block must make the call.
//
// Results never depend on timing, so sums of floats repeat bit for bit.
#pragma once

#include "core/cuda/kernel.cuh"

namespace fastdet::cuda {

__device__ inline unsigned vote(bool yes) { return __ballot_sync(kAllLanes, yes); }
__device__ inline unsigned lanes_below() { return (1u << lane()) - 1; }

template <class Value, class Shuffle>
__device__ inline Value shuffle_words(Value value, Shuffle shuffle) {
  if constexpr (std::is_same_v<Value, unsigned __int128>) {
    // By halves, because nvcc 12.6 and 12.8 never finish compiling a copy of this type into words.
    return Value(shuffle_words(uint64_t(value >> 64), shuffle)) << 64 | shuffle_words(uint64_t(value), shuffle);
  } else {
    unsigned words[sizeof(Value) / sizeof(unsigned)];
    memcpy(words, &value, sizeof(Value));
    for (unsigned& word : words) word = shuffle(word);
    memcpy(&value, words, sizeof(Value));
    return value;
  }
}

template <class Value>
__device__ inline Value from_lane(Value value, int source) {
  return shuffle_words(value, [=](unsigned word) { return __shfl_sync(kAllLanes, word, source); });
}

template <class Value>
__device__ inline Value from_partner(Value value, int distance) {
  return shuffle_words(value, [=](unsigned word) { return __shfl_xor_sync(kAllLanes, word, distance); });
}

// Combines each aligned group of `width` lanes, a power of two. All of its lanes get the result.
template <class Value, class Combine>
__device__ inline Value warp_reduce(Value value, Combine combine, int width = kWarp) {
  for (int distance = width / 2; distance > 0; distance /= 2) value = combine(value, from_partner(value, distance));
  return value;
}

template <class Value>
__device__ inline Value warp_sum(Value value, int width = kWarp) {
  return warp_reduce(value, [](Value a, Value b) { return a + b; }, width);
}

template <class Value>
__device__ inline Value warp_max(Value value, int width = kWarp) {
  return warp_reduce(value, [](Value a, Value b) { return larger(a, b); }, width);
}

struct Scan {
  int before, total;
};

__device__ inline Scan warp_scan(int value) {
  int sum = value;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane() >= distance) sum += lower;
  }
  return {sum - value, from_lane(sum, kWarp - 1)};
}

// Hands each warp's value to the lane of the same number in every warp, and zero to the other lanes.
template <class Value>
__device__ inline Value share_between_warps(Value value) {
  __shared__ Value values[kWarp];
  if (lane() == 0) values[warp()] = value;
  __syncthreads();
  value = lane() < int(blockDim.x) / kWarp ? values[lane()] : Value{};
  __syncthreads();
  return value;
}

template <class Value>
__device__ inline Value block_sum(Value value) {
  return warp_sum(share_between_warps(warp_sum(value)));
}

__device__ inline Scan block_scan(int value) {
  const Scan within = warp_scan(value), across = warp_scan(share_between_warps(within.total));
  return {from_lane(across.before, warp()) + within.before, across.total};
}

// Four running sums that are reduced together.
struct Sums {
  double values[4];

  __device__ Sums operator+(const Sums& other) const {
    Sums result;
    for (int index = 0; index < 4; ++index) result.values[index] = values[index] + other.values[index];
    return result;
  }
};

__device__ inline Sums block_total(const Sums* parts, int64_t count) {
  Sums sums{};
  for (int64_t index = threadIdx.x; index < count; index += blockDim.x) sums = sums + parts[index];
  return block_sum(sums);
}

}  // namespace fastdet::cuda
