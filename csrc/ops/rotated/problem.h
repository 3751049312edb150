// The problems of box_iou, nms and batched_nms on rotated boxes, whose rows are cx, cy, w, h and degrees.
#pragma once

#include "ops/suppression/problem.h"

namespace fastdet {

template <class T>
struct RotatedIou {
  int64_t batch, rows, columns;
  Strided<const T, 3> boxes1;  // [batch, rows, 5]
  Strided<const T, 3> boxes2;  // [batch, columns, 5]
  T* iou;                      // [batch, rows, columns]
};

// Its boxes are [count, 5].
template <class T>
struct RotatedNms : Nms<T> {};

template <class T>
FASTDET_INLINE bool is_finite_rotated(Strided<const T, 1> row) {
  return nan_unless_finite(row_as<Box, T>(row)) + (row[4] - row[4]) == 0;
}

}  // namespace fastdet
