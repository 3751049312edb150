// Shared by the random problems of all detection operators.
#pragma once

#include "core/check/random_inputs.h"
#include "ops/detection/problem.h"

namespace fastdet::check {

template <class T>
Detections<T> random_detections(RandomInputs& random, int64_t batch, int64_t rows) {
  const int64_t capacity = random.size_or_zero(12), count = batch * capacity;
  return {T(random.one_of({-1.0, 0.0, 0.01, 0.5, 0.97})),
          {T(random.iou_threshold()), random.below(4) == 0},
          random.below(2) ? INT32_MAX : random.size_or_zero(14),
          random.below(2) ? rows : at_most(random.size_or_zero(10), rows),
          capacity,
          random.below(3) == 0,
          random.output<T, Box<T>>(count),
          random.output<T>(count),
          random.output<int64_t>(count),
          random.output<int64_t>(count),
          random.output<int64_t>(batch)};
}

}  // namespace fastdet::check
