// The instruction sets that the kernels are built for, and which of them this processor runs.
#pragma once

#include <vector>

namespace fastdet {

enum class InstructionSet { kAvx512, kAvx2, kBaseline };

inline const char* name_of(InstructionSet set) {
  return set == InstructionSet::kAvx512 ? "avx512" : set == InstructionSet::kAvx2 ? "avx2" : "baseline";
}

// Best first. The features mirror the compiler flags in CMakeLists.txt.
inline std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl")) {
      sets.push_back(InstructionSet::kAvx512);
    }
    sets.push_back(InstructionSet::kAvx2);
  }
#endif
  sets.push_back(InstructionSet::kBaseline);
  return sets;
}

// Each set's kernels live in a namespace of their own, and specialise `run` for every struct of problems.h.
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
