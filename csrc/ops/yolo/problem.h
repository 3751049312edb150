// The problems of the YOLOv1 operators.
#pragma once

#include "ops/detection/problem.h"

namespace fastdet {

// A cell holds the class slots, then these for each box: object, x, y, w, h.
constexpr int kYoloBoxSlots = 5;

// Arrays on the grid are [batch, cells, depth], with at least one box in a cell.
struct YoloGrid {
  int64_t batch, size, classes, boxes;

  FASTDET_INLINE int64_t cells() const { return size * size; }
  FASTDET_INLINE int64_t depth() const { return classes + kYoloBoxSlots * boxes; }
};

template <class T>
struct YoloTargets {
  YoloGrid grid;
  Truths<T> truths;
  T* targets;  // all NaN for an image with a bad label
};

// A cell has an object unless its target's first object slot equals 0.
template <class T>
struct YoloComparison {
  YoloGrid grid;
  Strided<const T, 3> predictions, targets;
  T coord_weight, noobj_weight;
};

enum YoloTerm { kYoloLocalization, kYoloObject, kYoloNoObject, kYoloClassification, kYoloTerms };

template <class T>
struct YoloLoss {
  YoloComparison<T> comparison;
  T* terms[kYoloTerms];  // divided by max(batch, 1)
};

template <class T>
struct YoloLossBackward {
  const T* term_gradients[kYoloTerms];
  YoloComparison<T> comparison;
  Strided<T, 3> gradient;  // contiguous or channels first
};

template <class T>
struct YoloDetect {
  YoloGrid grid;
  Strided<const T, 3> predictions;
  Detections<T> detections;
};

}  // namespace fastdet
