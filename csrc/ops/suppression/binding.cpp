#include "ops/suppression/binding.h"

namespace fastdet {
namespace {

Tensor nms(Tensor boxes, Tensor scores, std::optional<Tensor> groups, double iou_threshold) {
  return run_nms<Nms>(boxes, scores, groups, iou_threshold);
}

FASTDET_OPERATOR(nms)

}  // namespace
}  // namespace fastdet
