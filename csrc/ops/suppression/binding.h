// The binding of NMS, for boxes of any shape.
#pragma once

#include "core/call.h"
#include "ops/suppression/problem.h"

namespace fastdet {

// A Problem is an Nms, or derives from one.
template <template <class> class Problem>
Tensor run_nms(Tensor& boxes, Tensor& scores, std::optional<Tensor>& groups, double iou_threshold) {
  return with_compute_type(boxes, [&]<class T>(T) {
    const Call call(boxes);
    const int64_t count = boxes.size(0);
    Tensor kept = call.empty<int64_t>({count});
    if (count == 0) return kept;
    int64_t kept_count = 0;
    call.run(Problem<T>{Nms<T>{count, call.view<T, 2>(boxes), call.view<T, 1>(scores),
                               groups ? call.view<int64_t, 1>(*groups) : Strided<const int64_t, 1>{}, T(iou_threshold),
                               write<int64_t>(kept), &kept_count}});
    return first_values(kept, kept_count);
  });
}

}  // namespace fastdet
