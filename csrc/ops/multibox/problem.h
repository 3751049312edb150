// multibox_loss and its gradient: their problems, and the arithmetic that the CPU and CUDA kernels share.
#pragma once

#include "ops/coding/problem.h"
#include "ops/matching/problem.h"

namespace fastdet {

// A prior's role in the loss is its truth's column, or one of these.
constexpr int32_t kUnused = -1;
constexpr int32_t kMinedNegative = -2;

template <class T, class S>
struct MultiboxLoss {
  SsdOutputs<T, S> outputs;
  Matching<T> matching;
  double ratio;
  T* localization;
  T* confidence;
  int32_t* roles;  // [batch, prior_count]
  T* normalizer;   // max(positives, 1), or NaN if any label is bad; both losses are divided by it
};

template <class T, class S>
struct MultiboxLossBackward {
  const T* localization_gradient;
  const T* confidence_gradient;
  SsdOutputs<T, S> outputs;
  Truths<T> truths;
  const int32_t* roles;  // any value that is neither kMinedNegative nor a column of the truths means kUnused
  const T* normalizer;
  Strided<S, 3> offsets_gradient, logits_gradient;  // contiguous or channels first
};

// Lanes.
template <class T>
FASTDET_INLINE T smooth_l1(T error) {
  const T size = error < 0 ? -error : error;
  return size < 1 ? error * error / 2 : size - 0.5f;
}

// Lanes.
template <class T>
FASTDET_INLINE T smooth_l1_slope(T error) {
  return at_most(at_least(error, T{} - 1), T{} + 1);
}

}  // namespace fastdet
