// A sum across lanes whose rounding does not depend on how many lanes the instruction set has.
#pragma once

#include "core/cpu/simd.h"

namespace fastdet::FASTDET_ISA {

// Sums run in as many lanes as the widest set has. A narrower set holds those in several vectors, called parts.
template <class T>
constexpr int kWideLanes = runtime::kLineBytes / sizeof(T);
constexpr int kWideParts = runtime::kLineBytes / FASTDET_VECTOR_BYTES;

// The sum of all lanes of `part(0)`, `part(1)`, ..., in the order of `fold`.
template <int First = 0, int Count = kWideParts, class Part>
FASTDET_INLINE auto wide_sum(const Part& part) {
  if constexpr (Count == 1) {
    return lane_sum(part(First));
  } else {
    return wide_sum<First, Count / 2>(part) + wide_sum<First + Count / 2, Count / 2>(part);
  }
}

}  // namespace fastdet::FASTDET_ISA
