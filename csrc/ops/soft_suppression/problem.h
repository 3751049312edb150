// soft_nms: its problem, and the arithmetic that the CPU and CUDA kernels share.
#pragma once

#include "core/problem.h"

namespace fastdet {

template <class T>
struct ScoreDecay {
  bool is_gaussian;
  T sigma, iou_threshold, score_threshold;  // sigma is above 0, and the others are at least 0
};

template <class T>
struct SoftNms {
  int64_t count;
  Strided<const T, 2> boxes;  // [count, 4]
  Strided<const T, 1> scores;
  Strided<const int64_t, 1> groups;  // without data for one group
  ScoreDecay<T> decay;
  int64_t* kept;  // room for `count`, as has the next
  T* kept_scores;
  int64_t* kept_count;  // in host memory
};

// Lanes. What a score is multiplied by, for this IoU with a box that has just been kept.
template <class T>
FASTDET_INLINE T decay_weight(T iou, const ScoreDecay<ScalarOf<T>>& decay) {
  if (decay.is_gaussian) return exponential(-(iou * iou) / decay.sigma);
  return iou >= decay.iou_threshold ? 1 - iou : T{} + 1;
}

}  // namespace fastdet
