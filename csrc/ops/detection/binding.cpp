#include "ops/detection/binding.h"

#include "ops/coding/binding.h"

namespace fastdet {
namespace {

template <class T>
GivenBoxes<T> given_boxes(const Call& call, Tensor& boxes, bool centred) {
  if (boxes.dim() == 3) return {call.view<T, 3>(boxes), 0, centred};
  const auto [data, strides] = call.view<T, 4>(boxes);
  return {{data, {strides[0], strides[1], strides[3]}}, strides[2], centred};
}

DetectionTensors multiclass_nms(Tensor boxes, Tensor scores, double score_threshold, double iou_threshold,
                                std::optional<int64_t> top_k, int64_t max_detections, bool class_agnostic,
                                std::optional<int64_t> max_candidates, bool best_class_only, bool centred,
                                bool over_smaller) {
  return with_storage_type(scores, [&]<class T, class S>(T, S) {
    const Call call(scores);
    const MulticlassNms<T, S> problem{scores.size(0),
                                      scores.size(1),
                                      scores.size(2),
                                      given_boxes<T>(call, boxes, centred),
                                      call.view<S, 3>(scores),
                                      best_class_only,
                                      {}};
    return run_detection<T>(
        call, problem, problem.batch, problem.rows,
        {score_threshold, iou_threshold, top_k, max_detections, class_agnostic, max_candidates, over_smaller});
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
