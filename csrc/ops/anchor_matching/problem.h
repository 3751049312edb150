// match_anchors: its problem, and the rule that the CPU and CUDA kernels share.
#pragma once

#include "core/problem.h"

namespace fastdet {

// An anchor's match is its truth's column, or one of these.
constexpr int kBackgroundAnchor = -1, kIgnoredAnchor = -2;

template <class T>
struct MatchAnchors {
  int64_t anchor_count;
  Strided<const T, 2> anchors;  // [anchor_count, 4]
  Truths<T> truths;
  T high, low;  // in 0..1, with low <= high
  bool rescue;
  int64_t* matches;  // [batch, anchor_count]
};

// Lanes. For an anchor's highest IoU and its first truth with that IoU, which is -1 in an image without objects.
template <class T, class Index>
FASTDET_INLINE Index match_by_thresholds(T best_iou, Index best_truth, ScalarOf<T> high, ScalarOf<T> low) {
  const Index unmatched =
      ((best_iou >= low) & (best_truth >= 0)) ? Index{} + kIgnoredAnchor : Index{} + kBackgroundAnchor;
  return best_iou >= high ? best_truth : unmatched;
}

}  // namespace fastdet
