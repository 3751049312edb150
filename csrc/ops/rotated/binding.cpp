#include "ops/suppression/binding.h"

#include "ops/rotated/problem.h"

namespace fastdet {
namespace {

Tensor rotated_box_iou(Tensor boxes1, Tensor boxes2) {
  return with_compute_type(boxes1, [&]<class T>(T) {
    const Call call(boxes1);
    std::vector<int64_t> shape = boxes1.sizes().vec();
    const int64_t rows = boxes1.size(-2), columns = shape.back() = boxes2.size(-2);
    Tensor iou = call.empty<T>(shape);
    if (iou.numel() == 0) return iou;
    call.run(RotatedIou<T>{iou.numel() / rows / columns, rows, columns, call.view<T, 3>(boxes1),
                           call.view<T, 3>(boxes2), write<T>(iou)});
    return iou;
  });
}

Tensor rotated_nms(Tensor boxes, Tensor scores, std::optional<Tensor> groups, double iou_threshold) {
  return run_nms<RotatedNms>(boxes, scores, groups, iou_threshold);
}

FASTDET_OPERATOR(rotated_box_iou)
FASTDET_OPERATOR(rotated_nms)

}  // namespace
}  // namespace fastdet
