#include "core/check/elementwise.h"
#include "ops/iou_loss/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void iou_loss(RandomInputs& random) {
  const int64_t batch = random.size(2), rows = random.size(12);
  const T eps = random.one_of({0.0, 1e-7});
  const auto first = random.boxes<S>(batch, rows);
  const auto second = random.boxes<T>(batch, rows);
  with_iou_loss<T>(IouKind(1 + random.below(3)), {eps, eps, eps},
                   [&](const auto& formula) { elementwise(random, formula, {batch, rows, 4}, first, second); });
}

FASTDET_CHECK(iou_loss)

}  // namespace
}  // namespace fastdet::check
