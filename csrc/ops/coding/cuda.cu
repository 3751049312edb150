// Box encoding and decoding: one streaming pass with 16-byte accesses, while the priors stay in cache.
#include "core/cuda/geometry.cuh"
#include "ops/coding/problem.h"

namespace fastdet::cuda {
namespace {

constexpr int kCodedPerThread = 2;  // loads in flight, to cover the memory's latency

template <class T>
__device__ inline Centred<T> code(const Box<T>& box, const Centred<T>& prior, Variances<T> variances) {
  return encode(box, prior, variances);
}

template <class T>
__device__ inline Box<T> code(const Centred<T>& offsets, const Centred<T>& prior, Variances<T> variances) {
  return decode(offsets, prior, variances);
}

// The layout is a template parameter so that no branch comes between the loads.
template <class T, template <class> class From, bool kIsContiguous>
__global__ void __launch_bounds__(kBlock) coding_kernel(Coding<T> problem) {
  const int64_t first = int64_t(blockIdx.x) * kBlock * kCodedPerThread + threadIdx.x;
  const int64_t count = problem.batch * problem.prior_count;
  From<T> values[kCodedPerThread];
  Centred<T> priors[kCodedPerThread];
#pragma unroll
  for (int step = 0; step < kCodedPerThread; ++step) {
    const int64_t index = smaller(first + step * kBlock, count - 1), prior = index % problem.prior_count;
    if constexpr (kIsContiguous) {
      values[step] = load(reinterpret_cast<const From<T>*>(problem.input.data) + index);
      priors[step] = load(reinterpret_cast<const Centred<T>*>(problem.priors.data) + prior);
    } else {
      values[step] = load_row<From, T>(problem.input[index / problem.prior_count], prior);
      priors[step] = load_row<Centred, T>(problem.priors, prior);
    }
  }
#pragma unroll
  for (int step = 0; step < kCodedPerThread; ++step) {
    const int64_t index = first + step * kBlock;
    auto result = code(values[step], priors[step], problem.variances);
    if (index < count) store(reinterpret_cast<decltype(result)*>(problem.output) + index, result);
  }
}

template <template <class> class From, class T>
void launch_coding(Device& device, const Coding<T>& problem) {
  const Strided<const T, 3> input = problem.input;
  const Strided<const T, 2> priors = problem.priors;
  const bool is_contiguous = has_aligned_rows(input) && has_aligned_rows(priors) && input.strides[1] == 4 &&
                             priors.strides[0] == 4 &&
                             (problem.batch == 1 || input.strides[0] == 4 * problem.prior_count);
  device.launch(is_contiguous ? coding_kernel<T, From, true> : coding_kernel<T, From, false>,
                divide_up(problem.batch * problem.prior_count, kBlock * kCodedPerThread), kBlock, problem);
}

template <class T>
void solve(Device& device, const EncodeBoxes<T>& problem) {
  launch_coding<Box>(device, problem);
}

template <class T>
void solve(Device& device, const DecodeBoxes<T>& problem) {
  launch_coding<Centred>(device, problem);
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_COMPUTE_KERNELS(EncodeBoxes)
FASTDET_COMPUTE_KERNELS(DecodeBoxes)
