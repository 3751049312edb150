// The problem of nms and batched_nms.
#pragma once

#include "core/problem.h"

namespace fastdet {

template <class T>
struct Nms {
  int64_t count;
  Strided<const T, 2> boxes;  // [count, 4]
  Strided<const T, 1> scores;
  Strided<const int64_t, 1> groups;  // without data for one group
  T iou_threshold;                   // in 0..1
  int64_t* kept;                     // room for `count`
  int64_t* kept_count;               // in host memory
};

}  // namespace fastdet
