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
  run(MulticlassNms<T, S>{batch, rows, classes, random.boxes<T>(batch, rows),
                          random.uniform<S>({batch, rows, classes}, 0, 1), random_detections<T>(random, batch, rows)});
}

FASTDET_CHECK(detection)

}  // namespace
}  // namespace fastdet::check
