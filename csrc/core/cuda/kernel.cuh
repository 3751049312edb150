// The frame of a cuda.cu file, which defines `solve(Device&, const Problem&)` in the namespace fastdet::cuda.
#pragma once

#include "core/cuda/device.cuh"

#define FASTDET_KERNEL(...)                         \
  namespace fastdet {                               \
  template <>                                       \
  void run(const __VA_ARGS__& problem, int index) { \
    cuda::Device device(index);                     \
    cuda::solve(device, problem);                   \
  }                                                 \
  }

namespace fastdet::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
// Kernels that spread over the whole GPU use the first size; those that give an image one block use the second.
constexpr int kBlock = 256;
constexpr int kImageBlock = 1024;
// For kernels that wait on memory: caps their registers so that this many blocks share a multiprocessor.
constexpr int kMinResidentBlocks = 4;

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline int warp() { return threadIdx.x / kWarp; }
__device__ inline int64_t global_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

}  // namespace fastdet::cuda
