#include "core/call.h"
#include "ops/iou/problem.h"

namespace fastdet {
namespace {

Tensor box_iou(Tensor boxes1, Tensor boxes2) {
  return with_compute_type(boxes1, [&]<class T>(T) {
    const Call call(boxes1);
    const int64_t rows = boxes1.size(-2), columns = boxes2.size(-2);
    std::vector<int64_t> shape = boxes1.sizes().vec();
    shape.back() = columns;
    Tensor iou = call.empty<T>(shape);
    if (const int64_t pairs = iou.numel()) {
      call.run(BoxIou<T>{pairs / rows / columns, rows, columns, call.view<T, 3>(boxes1), call.view<T, 3>(boxes2),
                         write<T>(iou)});
    }
    return iou;
  });
}

FASTDET_OPERATOR(box_iou)

}  // namespace
}  // namespace fastdet
