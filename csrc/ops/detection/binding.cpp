#include "ops/detection/binding.h"

#include "ops/coding/binding.h"

namespace fastdet {
namespace {

DetectionTensors multiclass_nms(Tensor boxes, Tensor scores, double score_threshold, double iou_threshold,
                                std::optional<int64_t> top_k, int64_t max_detections, bool class_agnostic) {
  return with_storage_type(scores, [&]<class T, class S>(T, S) {
    const Call call(scores);
    const MulticlassNms<T, S> problem{scores.size(0),         scores.size(1),          scores.size(2),
                                      call.view<T, 3>(boxes), call.view<S, 3>(scores), {}};
    return run_detection<T>(call, problem, problem.batch, problem.rows,
                            {score_threshold, iou_threshold, top_k, max_detections, class_agnostic});
  });
}

DetectionTensors ssd_detect(Tensor offsets, Tensor logits, Tensor priors, double centre_variance, double size_variance,
                            double score_threshold, double iou_threshold, std::optional<int64_t> top_k,
                            int64_t max_detections, bool class_agnostic) {
  return with_storage_type(logits, [&]<class T, class S>(T, S) {
    const Call call(logits);
    const auto outputs = ssd_outputs<T, S>(call, offsets, logits, priors, centre_variance, size_variance);
    return run_detection<T>(call, SsdDetect<T, S>{outputs, {}}, outputs.batch, outputs.prior_count,
                            {score_threshold, iou_threshold, top_k, max_detections, class_agnostic});
  });
}

FASTDET_OPERATOR(multiclass_nms)
FASTDET_OPERATOR(ssd_detect)

}  // namespace
}  // namespace fastdet
