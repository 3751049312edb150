#include "core/call.h"
#include "ops/soft_suppression/problem.h"

namespace fastdet {
namespace {

std::tuple<Tensor, Tensor> soft_nms(Tensor boxes, Tensor scores, std::optional<Tensor> groups, bool gaussian,
                                    double sigma, double iou_threshold, double score_threshold) {
  return with_compute_type(boxes, [&]<class T>(T) {
    const Call call(boxes);
    const int64_t count = boxes.size(0);
    const Tensor kept = call.empty<int64_t>({count}), kept_scores = call.empty<T>({count});
    int64_t kept_count = 0;
    if (count > 0) {
      call.run(SoftNms<T>{count,
                          call.view<T, 2>(boxes),
                          call.view<T, 1>(scores),
                          groups ? call.view<int64_t, 1>(*groups) : Strided<const int64_t, 1>{},
                          {gaussian, T(sigma), T(iou_threshold), T(score_threshold)},
                          write<int64_t>(kept),
                          write<T>(kept_scores),
                          &kept_count});
    }
    return std::tuple{first_values(kept, kept_count), first_values(kept_scores, kept_count)};
  });
}

FASTDET_OPERATOR(soft_nms)

}  // namespace
}  // namespace fastdet
