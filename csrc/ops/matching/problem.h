// match_priors' problem.
#pragma once

#include "core/problem.h"

namespace fastdet {

// The inputs, which multibox_loss has too.
template <class T>
struct Matching {
  int64_t prior_count;
  Strided<const T, 2> priors;  // [prior_count, 4]
  Truths<T> truths;
  T iou_threshold;  // in 0..1
};

template <class T>
struct MatchPriors {
  Matching<T> matching;
  int64_t* matches;  // [batch, prior_count]
};

}  // namespace fastdet
