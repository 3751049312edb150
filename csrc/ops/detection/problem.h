// The problems of multiclass_nms and ssd_detect.
#pragma once

#include "ops/coding/problem.h"

namespace fastdet {

// The options and results of any detection operator. An image's rows times classes is below 2^31.
template <class T>
struct Detections {
  T score_threshold, iou_threshold;
  int64_t top_k;  // at most the number of rows, which means no cut
  int64_t capacity;
  bool class_agnostic;
  Box<T>* boxes;  // [batch, capacity], as are the next three
  T* scores;
  int64_t* labels;
  int64_t* indices;
  int64_t* counts;  // [batch]
};

template <class T, class S>
struct MulticlassNms {
  int64_t batch, rows, classes;
  Strided<const T, 3> boxes;   // [batch, rows, 4]
  Strided<const S, 3> scores;  // [batch, rows, classes]
  Detections<T> detections;
};

template <class T, class S>
struct SsdDetect {
  SsdOutputs<T, S> outputs;
  Detections<T> detections;
};

}  // namespace fastdet
