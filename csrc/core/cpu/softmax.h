// The softmax of a tile's rows.
#pragma once

#include "core/cpu/vector_math.h"

namespace fastdet::FASTDET_ISA {

// The terms of a softmax over a tile's columns: each row's highest logit, and the sum of exp(logit - highest).
template <class T>
struct Softmax {
  Lanes<T> highest, sum;

  FASTDET_INLINE Lanes<T> cross_entropy(Lanes<T> logits) const { return logarithm(sum) - (logits - highest); }
};

template <class V>
FASTDET_INLINE V highest_column(const V* columns, int64_t count) {
  V even = columns[0], odd = columns[count - 1];  // two chains halve the wait
  for (int64_t index = 1; index + 1 < count; index += 2) {
    odd = at_least(odd, columns[index]);
    even = at_least(even, columns[index + 1]);
  }
  return at_least(even, odd);
}

// Replaces the logits in `columns` with exp(logit - highest).
template <class T>
FASTDET_INLINE Softmax<T> exponentiate(Lanes<T>* columns, int64_t count) {
  Softmax<T> softmax{highest_column(columns, count), {}};
  for (int64_t index = 0; index < count; ++index) {
    softmax.sum += columns[index] = exponential(columns[index] - softmax.highest);
  }
  return softmax;
}

}  // namespace fastdet::FASTDET_ISA
