// Stands in for the file of this name in csrc, with a Device that runs kernels on the host.
#pragma once

#include <numeric>

#include "core/problem.h"
#include "emulation.h"

namespace fastdet::cuda {

class Device {
 public:
  explicit Device(int) {}

  // Filled with a pattern, so that reading what nothing wrote shows.
  template <class Value>
  Value* allocate(int64_t count) {
    return reinterpret_cast<Value*>(scratch_.emplace_back(count * sizeof(Value), char(0x7d)).data());
  }

  template <class Value>
  Value* allocate_zeros(int64_t count) {
    Value* values = allocate<Value>(count);
    std::fill_n(values, count, Value{});
    return values;
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads,
              std::type_identity_t<Parameters>... arguments) {
    // Thue-Morse, so that an operator's kernels see both orders however many launches it makes.
    const bool backwards = __builtin_parity(emulation::launches++);
    emulation::kernel_body = [&] { kernel(arguments...); };
    blockDim.x = threads;
    for (int64_t block = 0; block < blocks; ++block) {
      blockIdx.x = backwards ? blocks - 1 - block : block;
      emulation::run_block(threads, backwards);
    }
  }

  template <class Key>
  int* stable_sort_by_key(Key* keys, int* values, int count) {
    int* sorted = allocate<int>(count);
    std::iota(sorted, sorted + count, 0);
    std::stable_sort(sorted, sorted + count, [=](int a, int b) { return keys[a] < keys[b]; });
    std::transform(sorted, sorted + count, sorted, [=](int index) { return values[index]; });
    return sorted;
  }

  int wait_for(const int* value) { return *value; }

  int64_t resident_threads() const { return 1024; }

 private:
  std::vector<std::vector<char>> scratch_;
};

}  // namespace fastdet::cuda
