#include "core/check/random_inputs.h"
#include "ops/iou/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void iou(RandomInputs& random) {
  const int64_t batch = random.size(2), rows = random.size(9), columns = random.size(11);
  run(BoxIou<T>{batch, rows, columns, random.boxes<T>(batch, rows), random.boxes<T>(batch, columns),
                random.output<T>(batch * rows * columns)});
}

FASTDET_CHECK(iou)

}  // namespace
}  // namespace fastdet::check
