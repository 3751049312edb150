// The only CUDA source that reads CUB's headers or calls torch, which keeps the families' quick to build.
#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/Exception.h>
#include <torch/headeronly/util/shim_utils.h>

#include <cub/device/device_radix_sort.cuh>

#include "core/backend.h"
#include "core/cuda/geometry.cuh"

namespace fastdet {

const Backend kBackend{"fastdet_native", "CUDA", cuda::kVectorBytes};

namespace cuda {
namespace {

void check(cudaError_t status) { STD_TORCH_CHECK(status == cudaSuccess, "CUDA: ", cudaGetErrorString(status)); }

}  // namespace

Device::Device(int index) : index_(index) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, reinterpret_cast<void**>(&stream_)));
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_device_guard(index, &guard_));
}

// torch's allocator reuses a block only for later work on the same stream, so kernels may still be running.
Device::~Device() {
  for (void* block : scratch_) aoti_torch_cuda_caching_allocator_raw_delete(block);
  aoti_torch_delete_device_guard(guard_);
}

void* Device::allocate_bytes(uint64_t bytes, bool zeroed) {
  void* block = nullptr;
  const auto error = aoti_torch_cuda_caching_allocator_raw_alloc(at_least<uint64_t>(bytes, 1), &block);
  STD_TORCH_CHECK(!error, "CUDA out of memory for ", bytes, " bytes of scratch space");
  scratch_.push_back(block);
  if (zeroed) check(cudaMemsetAsync(block, 0, bytes, stream_));
  return block;
}

void Device::launch_untyped(const void* kernel, int64_t blocks, int threads, void** arguments) {
  if (blocks == 0) return;
  STD_TORCH_CHECK(blocks <= INT32_MAX, "the input needs ", blocks, " blocks, more than one launch can have");
  check(cudaLaunchKernel(kernel, unsigned(blocks), threads, arguments, 0, stream_));
}

template <class Key>
int* Device::stable_sort_by_key(Key* keys, int* values, int count) {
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

template int* Device::stable_sort_by_key(uint32_t*, int*, int);
template int* Device::stable_sort_by_key(uint64_t*, int*, int);

int Device::wait_for(const int* value) {
  int result;
  check(cudaMemcpyAsync(&result, value, sizeof(int), cudaMemcpyDeviceToHost, stream_));
  check(cudaStreamSynchronize(stream_));
  return result;
}

int64_t Device::resident_threads() const {
  int multiprocessors, threads;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index_));
  check(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, index_));
  return int64_t(multiprocessors) * threads;
}

}  // namespace cuda
}  // namespace fastdet
