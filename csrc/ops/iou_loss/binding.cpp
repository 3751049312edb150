#include "core/elementwise_call.h"
#include "ops/iou_loss/problem.h"

namespace fastdet {
namespace {

Tensor box_iou_loss(Tensor boxes1, Tensor boxes2, int64_t reduction, int64_t kind, double eps, double alpha_eps) {
  return with_compute_type(boxes1, [&]<class T>(T) {
    return with_iou_loss<T>(IouKind(kind), {T(eps), T(eps), T(alpha_eps)},
                            [&](const auto& formula) { return elementwise_loss(formula, boxes1, boxes2, reduction); });
  });
}

std::tuple<Tensor, Tensor> box_iou_loss_backward(Tensor upstream, Tensor boxes1, Tensor boxes2, bool for_second,
                                                 int64_t reduction, int64_t kind, double eps, double alpha_eps) {
  return with_compute_type(boxes1, [&]<class T>(T) {
    return with_iou_loss<T>(IouKind(kind), {T(eps), T(eps), T(alpha_eps)}, [&](const auto& formula) {
      return elementwise_backward(formula, upstream, boxes1, boxes2, reduction, for_second);
    });
  });
}

FASTDET_OPERATOR(box_iou_loss)
FASTDET_OPERATOR(box_iou_loss_backward)

}  // namespace
}  // namespace fastdet
