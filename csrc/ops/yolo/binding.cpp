#include "ops/detection/binding.h"

#include "core/call.h"
#include "ops/yolo/problem.h"

namespace fastdet {
namespace {

YoloGrid grid_of(const Tensor& predictions, int64_t classes) {
  return {predictions.size(0), predictions.size(1), classes, (predictions.size(3) - classes) / kYoloBoxSlots};
}

template <class T>
YoloComparison<T> yolo_comparison(const Call& call, Tensor& predictions, Tensor& targets, int64_t classes,
                                  double coord_weight, double noobj_weight) {
  return {grid_of(predictions, classes), call.view<T, 3>(predictions, 1), call.view<T, 3>(targets, 1), T(coord_weight),
          T(noobj_weight)};
}

Tensor yolo_targets(Tensor boxes, Tensor labels, int64_t classes, int64_t size, int64_t boxes_per_cell) {
  return with_compute_type(boxes, [&]<class T>(T) {
    const Call call(boxes);
    const YoloGrid grid{boxes.size(0), size, classes, boxes_per_cell};
    Tensor targets = call.empty<T>({grid.batch, size, size, grid.depth()});
    if (targets.numel() > 0) call.run(YoloTargets<T>{grid, call.truths<T>(boxes, labels), write<T>(targets)});
    return targets;
  });
}

std::tuple<Tensor, Tensor, Tensor, Tensor> yolo_loss(Tensor predictions, Tensor targets, int64_t classes,
                                                     double coord_weight, double noobj_weight) {
  return with_compute_type(predictions, [&]<class T>(T) {
    const Call call(predictions);
    std::tuple terms{call.empty<T>({}), call.empty<T>({}), call.empty<T>({}), call.empty<T>({})};
    const auto& [localization, object, no_object, classification] = terms;
    call.run(YoloLoss<T>{yolo_comparison<T>(call, predictions, targets, classes, coord_weight, noobj_weight),
                         {write<T>(localization), write<T>(object), write<T>(no_object), write<T>(classification)}});
    return terms;
  });
}

Tensor yolo_loss_backward(Tensor localization, Tensor object, Tensor no_object, Tensor classification,
                          Tensor predictions, Tensor targets, int64_t classes, double coord_weight,
                          double noobj_weight) {
  return with_compute_type(predictions, [&]<class T>(T) {
    const Call call(predictions);
    Tensor gradient = call.empty_gradient(predictions);
    if (gradient.numel() == 0) return gradient;
    const auto scalar = [&](Tensor& tensor) { return call.contiguous<T>(tensor); };
    call.run(YoloLossBackward<T>{{scalar(localization), scalar(object), scalar(no_object), scalar(classification)},
                                 yolo_comparison<T>(call, predictions, targets, classes, coord_weight, noobj_weight),
                                 call.write_gradient<T>(gradient)});
    return gradient;
  });
}

DetectionTensors yolo_detect(Tensor predictions, int64_t classes, double score_threshold, double iou_threshold,
                             std::optional<int64_t> top_k, int64_t max_detections, bool class_agnostic) {
  return with_compute_type(predictions, [&]<class T>(T) {
    const Call call(predictions);
    const YoloGrid grid = grid_of(predictions, classes);
    return run_detection<T>(call, YoloDetect<T>{grid, call.view<T, 3>(predictions, 1), {}}, grid.batch,
                            grid.cells() * grid.boxes,
                            {score_threshold, iou_threshold, top_k, max_detections, class_agnostic});
  });
}

FASTDET_OPERATOR(yolo_targets)
FASTDET_OPERATOR(yolo_loss)
FASTDET_OPERATOR(yolo_loss_backward)
FASTDET_OPERATOR(yolo_detect)

}  // namespace
}  // namespace fastdet
