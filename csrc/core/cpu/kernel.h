// The frame of a kernel file, which is built once for each instruction set, in the namespace FASTDET_ISA.
//
// Kernels use no standard-library function that the linker could share between objects: it might pick the AVX-512 copy
// for the baseline. check_symbols.cmake fails the build if one slips in.
#pragma once

#include "core/cpu/runtime.h"
#include "core/problem.h"

namespace fastdet {

namespace avx512 {
template <class Problem>
void run(const Problem& problem);
}
namespace avx2 {
template <class Problem>
void run(const Problem& problem);
}
namespace baseline {
template <class Problem>
void run(const Problem& problem);
}

template <class Problem>
void run_on([[maybe_unused]] InstructionSet set, const Problem& problem) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return avx512::run(problem);
  if (set == InstructionSet::kAvx2) return avx2::run(problem);
#endif
  baseline::run(problem);
}

}  // namespace fastdet

// Each build of a file defines its own set's `run`. The baseline's adds core/problem.h's, which picks among them.
#define FASTDET_KERNEL(...)                           \
  namespace fastdet {                                 \
  template <>                                         \
  void FASTDET_ISA::run(const __VA_ARGS__& problem) { \
    FASTDET_ISA::solve(problem);                      \
  }                                                   \
  FASTDET_PICK_KERNEL(__VA_ARGS__)                    \
  }
#ifdef FASTDET_IS_BASELINE
#define FASTDET_PICK_KERNEL(...)                 \
  template <>                                    \
  void run(const __VA_ARGS__& problem, int) {    \
    run_on(runtime::instruction_set(), problem); \
  }
#else
#define FASTDET_PICK_KERNEL(...)
#endif

namespace fastdet::FASTDET_ISA {

// For the lambdas of inner loops, whose vectors must stay in registers.
#define FASTDET_LAMBDA __attribute__((always_inline))

// An uninitialised array, with room for one whole vector to be read or written at any index up to its size.
template <class Element>
class Buffer {
 public:
  explicit Buffer(int64_t size = 0) : size_(size), data_(allocate(size)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { runtime::release(data_); }

  Element* data() const { return data_; }
  operator Element*() const { return data_; }

  // Grows to at least this size, and keeps the first `used` elements.
  void reserve(int64_t size, int64_t used = 0) {
    if (size <= size_) return;
    const int64_t grown = at_least(size, 2 * used);
    Element* larger = allocate(grown);
    memcpy(larger, data_, used * sizeof(Element));
    runtime::release(data_);
    data_ = larger;
    size_ = grown;
  }

 private:
  static constexpr int kMostLanes = 16;

  static Element* allocate(int64_t size) {
    return static_cast<Element*>(runtime::allocate((size + kMostLanes) * sizeof(Element)));
  }

  int64_t size_;
  Element* data_;
};

template <class Element>
void fill(Element* array, int64_t count, Element value) {
  for (int64_t index = 0; index < count; ++index) array[index] = value;
}

// For some rows of one image of a `Call::write_gradient`.
template <class S>
void fill_zeros(Strided<S, 2> gradient, int64_t rows, int64_t columns) {
  const auto zero = [](void* first, int64_t count) { memset(first, 0, count * sizeof(S)); };
  if (gradient.strides[1] == 1 || gradient.strides[1] == rows) return zero(gradient.data, rows * columns);
  for (int64_t column = 0; column < columns; ++column) zero(&gradient[0][column], rows);
}

// Less work than this does not repay waking a thread.
constexpr int64_t kCyclesPerPiece = 20'000;

// Calls `function(begin, end)` on pieces of 0..count, in parallel if the rough cost of an item makes that worthwhile.
template <class Function>
void parallel_for(int64_t count, int64_t cycles_per_item, const Function& function) {
  const int64_t grain = divide_up(kCyclesPerPiece, at_least<int64_t>(cycles_per_item, 1));
  const runtime::Piece piece = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Function*>(context))(begin, end);
  };
  if (count >= 2 * grain) return runtime::run_in_parallel(count, grain, piece, &function);
  if (count > 0) piece(&function, 0, count);
}

// The same over `outer` runs of `inner` items each, calling `function(run, begin, end)` for pieces of one run.
template <class Function>
void parallel_for_runs(int64_t outer, int64_t inner, int64_t cycles_per_item, const Function& function) {
  parallel_for(outer * inner, cycles_per_item, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin / inner; run * inner < end; ++run) {
      function(run, at_least<int64_t>(begin - run * inner, 0), at_most(end - run * inner, inner));
    }
  });
}

}  // namespace fastdet::FASTDET_ISA
