#include "core/call.h"
#include "ops/iou/problem.h"

namespace fastdet {
namespace {

template <class T>
BoxPairs<T> box_pairs(const Call& call, Tensor& boxes1, Tensor& boxes2, int64_t kind, double eps) {
  const Shape shape = boxes1.sizes();
  int64_t batch = 1;
  for (const int64_t size : shape.slice(0, shape.size() - 2)) batch *= size;
  return {IouKind(kind),           {0, T(eps), T(eps)},    batch, boxes1.size(-2), boxes2.size(-2),
          call.view<T, 3>(boxes1), call.view<T, 3>(boxes2)};
}

Tensor box_iou_variant(Tensor boxes1, Tensor boxes2, int64_t kind, double eps) {
  return with_compute_type(boxes1, [&]<class T>(T) {
    const Call call(boxes1);
    std::vector<int64_t> shape = boxes1.sizes().vec();
    shape.back() = boxes2.size(-2);
    Tensor iou = call.empty<T>(shape);
    if (iou.numel() > 0) call.run(BoxIou<T>{box_pairs<T>(call, boxes1, boxes2, kind, eps), write<T>(iou)});
    return iou;
  });
}

Tensor box_iou(Tensor boxes1, Tensor boxes2) {
  return box_iou_variant(std::move(boxes1), std::move(boxes2), int64_t(IouKind::kPlain), 0);
}

std::tuple<Tensor, Tensor> box_iou_backward(Tensor upstream, Tensor boxes1, Tensor boxes2, int64_t kind, double eps) {
  return with_compute_type(boxes1, [&]<class T>(T) {
    const Call call(boxes1);
    Tensor gradient1 = call.empty<T>(boxes1.sizes()), gradient2 = call.empty<T>(boxes2.sizes());
    if (gradient1.numel() + gradient2.numel() > 0) {
      const BoxIouBackward<T> problem{box_pairs<T>(call, boxes1, boxes2, kind, eps), call.view<T, 3>(upstream),
                                      write<Box<T>>(gradient1), write<Box<T>>(gradient2)};
      call.run(problem.oriented());
    }
    return std::tuple{gradient1, gradient2};
  });
}

FASTDET_OPERATOR(box_iou)
FASTDET_OPERATOR(box_iou_variant)
FASTDET_OPERATOR(box_iou_backward)

}  // namespace
}  // namespace fastdet
