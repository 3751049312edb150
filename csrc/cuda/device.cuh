// Everything that the kernels need from CUDA and torch during one operator call.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>

#include <cub/device/device_radix_sort.cuh>
#include <vector>

#include "tensors.h"

namespace fastdet::cuda {

inline void check(cudaError_t status) { STD_TORCH_CHECK(status == cudaSuccess, "CUDA: ", cudaGetErrorString(status)); }

// Works on the tensor's GPU and torch's current stream there.
class Device {
 public:
  explicit Device(const Tensor& tensor) : index_(gpu_of(tensor)), guard_(index_) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index_, reinterpret_cast<void**>(&stream_)));
  }

  // torch's allocator reuses a block only for later work on the same stream, so kernels may still be running.
  ~Device() {
    for (void* block : scratch_) aoti_torch_cuda_caching_allocator_raw_delete(block);
  }

  template <class Value>
  Value* allocate(int64_t count) {
    const uint64_t bytes = at_least<int64_t>(count, 1) * sizeof(Value);
    void* block = nullptr;
    STD_TORCH_CHECK(aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &block) == 0, "CUDA out of memory for ", bytes,
                    " bytes of scratch space");
    scratch_.push_back(block);
    return static_cast<Value*>(block);
  }

  template <class Value>
  Value* allocate_zeros(int64_t count) {
    Value* values = allocate<Value>(count);
    check(cudaMemsetAsync(values, 0, count * sizeof(Value), stream_));
    return values;
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads,
              std::type_identity_t<Parameters>... arguments) {
    if (blocks == 0) return;
    STD_TORCH_CHECK(blocks <= INT32_MAX, "the input needs ", blocks, " blocks, more than one launch can have");
    void* pointers[] = {&arguments...};
    check(cudaLaunchKernel(kernel, unsigned(blocks), threads, pointers, 0, stream_));
  }

  // The values by rising key. Both inputs are overwritten.
  template <class Key>
  int* stable_sort_by_key(Key* keys, int* values, int count) {
    cub::DoubleBuffer<Key> key_buffers(keys, allocate<Key>(count));
    cub::DoubleBuffer<int> value_buffers(values, allocate<int>(count));
    size_t bytes = 0;
    const auto sort = [&](void* scratch) {
      check(cub::DeviceRadixSort::SortPairs(scratch, bytes, key_buffers, value_buffers, count, 0, 8 * sizeof(Key),
                                            stream_));
    };
    sort(nullptr);  // only measures
    sort(allocate<char>(bytes));
    return value_buffers.Current();
  }

  int wait_for(const int* value) {
    int result;
    check(cudaMemcpyAsync(&result, value, sizeof(int), cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
    return result;
  }

  // How many threads the GPU can hold at once.
  int64_t resident_threads() const {
    int multiprocessors, threads;
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index_));
    check(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, index_));
    return int64_t(multiprocessors) * threads;
  }

 private:
  static int gpu_of(const Tensor& tensor) {
    STD_TORCH_CHECK(tensor.is_cuda(), "all tensors must be on one GPU");
    return tensor.get_device_index();
  }

  int index_;
  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
  std::vector<void*> scratch_;
};

}  // namespace fastdet::cuda
