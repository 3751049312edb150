// The CPU backend: its choice of instruction set, and torch's threads.
#include "core/backend.h"

#include <pthread.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <exception>

#include "core/cpu/runtime.h"

namespace fastdet {
namespace {

std::atomic<InstructionSet> chosen_set = supported_instruction_sets().front();

// GNU OpenMP waits for ever, in a forked child, for threads that only the parent has.
bool is_forked_child = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

}  // namespace

constinit const Backend kBackend{"fastdet_native", "CPU", 1};

InstructionSet runtime::instruction_set() { return chosen_set.load(std::memory_order_relaxed); }

void runtime::run_in_parallel(int64_t count, int64_t grain, Piece piece, const void* context) {
  if (is_forked_child) return piece(context, 0, count);
  std::atomic_flag failed;
  std::exception_ptr error;
  torch::stable::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    try {
      piece(context, begin, end);
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

// For module.cpp, which has checked that the processor runs this set.
extern "C" __attribute__((visibility("default"))) void fastdet_use_instruction_set(InstructionSet set) {
  chosen_set = set;
}

}  // namespace fastdet
