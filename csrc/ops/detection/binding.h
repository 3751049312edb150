// Shared by the bindings of all detection operators.
#pragma once

#include "core/call.h"
#include "ops/detection/problem.h"

namespace fastdet {

struct DetectionOptions {
  double score_threshold, iou_threshold;
  std::optional<int64_t> top_k;
  int64_t max_detections;
  bool class_agnostic;
  std::optional<int64_t> max_candidates = std::nullopt;
  bool over_smaller = false;
};

using DetectionTensors = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

// Completes a problem with its options and results, and runs it.
template <class T, class Problem>
DetectionTensors run_detection(const Call& call, Problem problem, int64_t batch, int64_t rows,
                               const DetectionOptions& options) {
  const int64_t capacity = options.max_detections;
  DetectionTensors result{call.empty<T>({batch, capacity, 4}), call.empty<T>({batch, capacity}),
                          call.empty<int64_t>({batch, capacity}), call.empty<int64_t>({batch, capacity}),
                          call.empty<int64_t>({batch})};
  const auto& [boxes, scores, labels, indices, counts] = result;
  problem.detections = {T(options.score_threshold),
                        {T(options.iou_threshold), options.over_smaller},
                        at_most<int64_t>(options.max_candidates.value_or(INT32_MAX), INT32_MAX),
                        at_most(options.top_k.value_or(rows), rows),
                        capacity,
                        options.class_agnostic,
                        write<Box<T>>(boxes),
                        write<T>(scores),
                        write<int64_t>(labels),
                        write<int64_t>(indices),
                        write<int64_t>(counts)};
  if (batch > 0) call.run(problem);
  return result;
}

}  // namespace fastdet
