// focal_loss: its problems, and the arithmetic that the CPU and CUDA kernels share.
#pragma once

#include "core/logistic.h"
#include "core/problem.h"

namespace fastdet {

// An anchor's class is a column of the logits, or one of these.
constexpr int64_t kBackgroundClass = -1, kIgnoredClass = -2;

FASTDET_INLINE bool is_bad_class(int64_t wanted, int64_t classes) {
  return wanted < kIgnoredClass || wanted >= classes;
}

template <class T>
struct FocalSettings {
  T positive_weight, negative_weight, gamma;
};

// Rows times classes is below 2^31.
template <class T, class S>
struct FocalInputs {
  int64_t batch, rows, classes;
  Strided<const S, 3> logits;        // [batch, rows, classes]
  Strided<const int64_t, 2> wanted;  // [batch, rows]
  FocalSettings<T> settings;
};

template <class T, class S>
struct FocalLoss {
  FocalInputs<T, S> inputs;
  T* sums;  // [batch]; NaN for an image with a bad class
};

template <class T, class S>
struct FocalLossBackward {
  const T* sum_gradients;  // [batch]
  FocalInputs<T, S> inputs;
  Strided<S, 3> gradient;  // NaN in a row with a bad class
};

// The unweighted loss of a logit whose target is 0. For a target of 1, negate the logit, and the slope.
template <class T>
struct FocalTerm {
  T loss, slope;
};

// Lanes. `IsSquare` says that gamma is 2, which spares an exponential.
template <bool IsSquare, class T>
FASTDET_INLINE FocalTerm<T> focal_term(T logit, ScalarOf<T> gamma) {
  const auto [p, not_p, entropy, minus_log_p] = logistic(logit);
  // Long before this bound the entropy is 0. It keeps a gamma of 0 from meeting an infinity.
  const T focus = IsSquare ? p * p : exponential(at_most(minus_log_p, T{} + 1000) * -gamma);
  return {focus * entropy, focus * ((not_p * gamma) * entropy + p)};
}

}  // namespace fastdet
