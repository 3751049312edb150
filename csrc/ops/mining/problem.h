// mine_hard_negatives: its problem, and the arithmetic that the CPU and CUDA kernels share.
#pragma once

#include "core/problem.h"

namespace fastdet {

template <class T>
struct MineHardNegatives {
  int64_t batch, prior_count;
  Strided<const T, 2> loss;            // [batch, prior_count]
  Strided<const uint8_t, 2> positive;  // [batch, prior_count]
  double ratio;                        // at least 0
  uint8_t* mined;                      // [batch, prior_count]
};

// How many negatives an image with this many positives mines.
FASTDET_INLINE int64_t negative_quota(int64_t positives, int64_t priors, double ratio) {
  const double wanted = ratio * double(positives > 1 ? positives : 1);
  return wanted < double(priors - positives) ? int64_t(wanted) : priors - positives;
}

}  // namespace fastdet
