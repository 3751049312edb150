// Box encoding and decoding: one streaming pass with 16-byte accesses, while the priors stay in cache.
#pragma once

#include "geometry.cuh"

namespace fastdet::cuda {

constexpr int kCodedPerThread = 2;  // loads in flight, to cover the memory's latency

template <class T>
__device__ inline Centred<T> code(const Box<T>& box, const Centred<T>& prior, Variances<T> variances) {
  return encode(box, prior, variances);
}

template <class T>
__device__ inline Box<T> code(const Centred<T>& offsets, const Centred<T>& prior, Variances<T> variances) {
  return decode(offsets, prior, variances);
}

template <class T, class From, class To>
__global__ void __launch_bounds__(kBlock) coding_kernel(const From* input, int64_t count, const Centred<T>* priors,
                                                        int64_t prior_count, Variances<T> variances, To* output) {
  const int64_t first = int64_t(blockIdx.x) * kBlock * kCodedPerThread + threadIdx.x;
  From values[kCodedPerThread];
  Centred<T> anchors[kCodedPerThread];
#pragma unroll
  for (int step = 0; step < kCodedPerThread; ++step) {
    const int64_t index = smaller(first + step * kBlock, count - 1);
    values[step] = load(input + index);
    anchors[step] = load(priors + index % prior_count);
  }
#pragma unroll
  for (int step = 0; step < kCodedPerThread; ++step) {
    const int64_t index = first + step * kBlock;
    if (index < count) store(output + index, code(values[step], anchors[step], variances));
  }
}

template <template <class> class Problem, class T, class From, class To>
void launch_coding(Device& device, const Problem<T>& problem, const From* input, To* output) {
  const int64_t count = problem.batch * problem.prior_count;
  device.launch(coding_kernel<T, From, To>, divide_up(count, kBlock * kCodedPerThread), kBlock, input, count,
                problem.priors, problem.prior_count, problem.variances, output);
}

template <class T>
void solve(Device& device, const EncodeBoxes<T>& problem) {
  launch_coding(device, problem, problem.boxes, problem.offsets);
}

template <class T>
void solve(Device& device, const DecodeBoxes<T>& problem) {
  launch_coding(device, problem, problem.offsets, problem.boxes);
}

}  // namespace fastdet::cuda
