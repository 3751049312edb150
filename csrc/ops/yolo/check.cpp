#include "ops/detection/check.h"

#include "core/check/random_inputs.h"
#include "ops/yolo/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void yolo(RandomInputs& random) {
  const YoloGrid grid{random.size(5), random.size(3), random.size_or_zero(6), random.size(2)};
  const int64_t shape[] = {grid.batch, grid.cells(), grid.depth()};
  T* targets = random.output<T>(grid.batch * grid.cells() * grid.depth());
  run(YoloTargets<T>{grid, random.truths<T>(grid.batch, grid.classes), targets});
  const YoloComparison<T> comparison{grid, random.uniform<T>(shape, -0.1, 1.1), random.strided(targets, shape), 5, 0.5};
  run(YoloLoss<T>{comparison, {random.output<T>(), random.output<T>(), random.output<T>(), random.output<T>()}});
  run(YoloLossBackward<T>{{random.scalar<T>(), random.scalar<T>(), random.scalar<T>(), random.scalar<T>()},
                          comparison,
                          random.gradient<T>(grid.batch, grid.cells(), grid.depth())});
  run(YoloDetect<T>{grid, comparison.predictions, random_detections<T>(random, grid.batch, grid.cells() * grid.boxes)});
}

FASTDET_CHECK(yolo)

}  // namespace
}  // namespace fastdet::check
