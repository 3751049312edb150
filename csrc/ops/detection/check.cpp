#include "ops/coding/check.h"

#include "core/check/random_inputs.h"
#include "ops/detection/check.h"
#include "ops/detection/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void detection(RandomInputs& random) {
  const auto outputs = random_ssd_outputs<T, S>(random);
  const int64_t batch = outputs.batch, rows = outputs.prior_count, classes = outputs.columns - 1;
  run(SsdDetect<T, S>{outputs, random_detections<T>(random, batch, rows)});
  const int64_t per_row = random.below(4) ? 1 : at_least<int64_t>(classes, 1);
  const auto [data, strides] = random.boxes<T>(batch, rows * per_row);
  const GivenBoxes<T> boxes{
      {data, {strides[0], strides[1] * per_row, strides[2]}}, per_row > 1 ? strides[1] : 0, random.below(3) == 0};
  run(MulticlassNms<T, S>{batch, rows, classes, boxes, random.uniform<S>({batch, rows, classes}, 0, 1),
                          random.below(3) == 0, random_detections<T>(random, batch, rows)});
}

FASTDET_CHECK(detection)

}  // namespace
}  // namespace fastdet::check
