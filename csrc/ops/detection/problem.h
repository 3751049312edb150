// The problems of multiclass_nms and ssd_detect.
#pragma once

#include "ops/coding/problem.h"

namespace fastdet {

// The options and results of any detection operator. An image's rows times classes is below 2^31.
template <class T>
struct Detections {
  T score_threshold;
  OverlapLimit<T> overlap;
  int64_t max_candidates;  // below 2^31, which is enough for all
  int64_t top_k;           // at most the number of rows, which means no cut
  int64_t capacity;
  bool class_agnostic;
  Box<T>* boxes;  // [batch, capacity], as are the next three
  T* scores;
  int64_t* labels;
  int64_t* indices;
  int64_t* counts;  // [batch]
};

template <class T>
struct GivenBoxes {
  Strided<const T, 3> first_class;  // [batch, rows, 4]
  int64_t class_stride;             // 0 if the classes share a box
  bool centred;

  // A matrix with a row of four values for each of the image's rows.
  FASTDET_INLINE Strided<const T, 2> of_class(int64_t image, int64_t label) const {
    Strided<const T, 2> rows = first_class[image];
    rows.data += label * class_stride;
    return rows;
  }

  FASTDET_INLINE Box<T> to_corners(const Box<T>& values) const {
    return centred ? corners<T>({values.x1, values.y1, values.x2, values.y2}) : values;
  }
};

template <class T, class S>
struct MulticlassNms {
  int64_t batch, rows, classes;
  GivenBoxes<T> boxes;
  Strided<const S, 3> scores;  // [batch, rows, classes]
  bool best_class_only;
  Detections<T> detections;
};

template <class T, class S>
struct SsdDetect {
  SsdOutputs<T, S> outputs;
  Detections<T> detections;
};

}  // namespace fastdet
