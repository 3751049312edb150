#include "core/check/random_inputs.h"
#include "ops/iou/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void iou(RandomInputs& random) {
  const int64_t batch = random.size(2), rows = random.size(9), columns = random.size(11);
  const T eps = random.one_of({0.0, 1e-7});
  const BoxPairs<T> pairs{
      IouKind(random.below(4)),       {0, eps, eps}, batch, rows, columns, random.boxes<T>(batch, rows),
      random.boxes<T>(batch, columns)};
  run(BoxIou<T>{pairs, random.output<T>(batch * rows * columns)});
  run(BoxIouBackward<T>{pairs, random.uniform<T>({batch, rows, columns}, -1, 1), random.output<T, Box<T>>(batch * rows),
                        random.output<T, Box<T>>(batch * columns)});
}

FASTDET_CHECK(iou)

}  // namespace
}  // namespace fastdet::check
