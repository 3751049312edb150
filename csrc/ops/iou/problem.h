// box_iou's problem. Its arithmetic is in core/box_math.h, because most families need it.
#pragma once

#include "core/problem.h"

namespace fastdet {

template <class T>
struct BoxIou {
  int64_t batch, rows, columns;
  Strided<const T, 3> boxes1;  // [batch, rows, 4]
  Strided<const T, 3> boxes2;  // [batch, columns, 4]
  T* iou;                      // [batch, rows, columns]
};

}  // namespace fastdet
