// The sigmoid and softplus of a logit, of which binary cross-entropies are made. On the CPU, include vector_math.h
// first to use it on lanes.
//
//   cross-entropy against the target t:  softplus(x) - t x,  with the derivative  sigmoid(x) - t
#pragma once

#include "core/box_math.h"

namespace fastdet {

// Each is within a few units in the last place for any x, however small it gets. NaN gives NaN.
template <class T>
struct Logistic {
  T sigmoid, sigmoid_of_negated;    // p and 1 - p
  T softplus, softplus_of_negated;  // -log(1 - p) and -log(p)
};

// 2 atanh(s) / 2s is the sum of (2s)^2n / (4^n (2n + 1)). These are its terms from n = First to Last, over (2s)^2First.
// Taking them in pairs halves the chain of dependent steps.
template <int First, int Last, class T>
FASTDET_INLINE T atanh_series(T square, T fourth) {
  constexpr ScalarOf<T> kConstant = 1 / (double(int64_t(1) << 2 * First) * (2 * First + 1));
  constexpr ScalarOf<T> kSlope = 1 / (double(int64_t(4) << 2 * First) * (2 * First + 3));
  if constexpr (First + 1 == Last) {
    return square * kSlope + kConstant;
  } else {
    return atanh_series<First + 2, Last>(square, fourth) * fourth + (square * kSlope + kConstant);
  }
}

// Lanes. With e = exp(-|x|), log(1 + e) = 2 atanh(s) for s = e / (2 + e) in 0..1/3, where the series is short. So one
// exponential and one division serve all four, and the compiler drops those that go unused.
template <class T>
FASTDET_INLINE Logistic<T> logistic(T x) {
  using Scalar = ScalarOf<T>;
  constexpr int kTerms = sizeof(Scalar) == 4 ? 6 : 16;
  const T zero{}, e = exponential(at_most(x, -x));
  const T reciprocal = 1 / ((e + 1) * (e + 2)), high = (e + 2) * reciprocal, low = e * high;
  const T twice_s = e * ((e + e + 2) * reciprocal), square = twice_s * twice_s;
  const T tail = twice_s + twice_s * (square * atanh_series<1, kTerms>(square, square * square));
  return {x < 0 ? low : high, x < 0 ? high : low, at_least(x, zero) + tail, at_least(-x, zero) + tail};
}

}  // namespace fastdet
