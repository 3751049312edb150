// Everything that the kernels need from CUDA and torch during one operator call. The tests' host emulation replaces
// this file and device.cu.
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "core/problem.h"

struct DeviceGuardOpaque;

namespace fastdet::cuda {

// Works on one GPU, and on torch's current stream there.
class Device {
 public:
  explicit Device(int index);
  Device(const Device&) = delete;
  ~Device();

  // Scratch memory, for the kernels of this call.
  template <class Value>
  Value* allocate(int64_t count) {
    return static_cast<Value*>(allocate_bytes(count * sizeof(Value), false));
  }

  template <class Value>
  Value* allocate_zeros(int64_t count) {
    return static_cast<Value*>(allocate_bytes(count * sizeof(Value), true));
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads,
              std::type_identity_t<Parameters>... arguments) {
    void* pointers[] = {&arguments...};
    launch_untyped(reinterpret_cast<const void*>(kernel), blocks, threads, pointers);
  }

  // The values by rising key, which is a uint32_t or a uint64_t. Both inputs are overwritten.
  template <class Key>
  int* stable_sort_by_key(Key* keys, int* values, int count);

  int wait_for(const int* value);

  // How many threads the GPU can hold at once.
  int64_t resident_threads() const;

 private:
  void* allocate_bytes(uint64_t bytes, bool zeroed);
  void launch_untyped(const void* kernel, int64_t blocks, int threads, void** arguments);

  int index_;
  cudaStream_t stream_;
  DeviceGuardOpaque* guard_;
  std::vector<void*> scratch_;
};

}  // namespace fastdet::cuda
