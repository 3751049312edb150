#include "core/check/random_inputs.h"
#include "ops/rotated/problem.h"

namespace fastdet::check {
namespace {

template <class T>
Strided<const T, 3> rotated_boxes(RandomInputs& random, int64_t batch, int64_t count) {
  const double size = random.one_of({0.02, 0.2, 0.9});
  const double ranges[] = {1, 1, size, size * random.one_of({1.0, 0.01}), random.one_of({1.0, 720.0, -1e20})};
  const T* values =
      random.values<T>(batch * count * 5, [&](int64_t index) { return random.fraction() * ranges[index % 5]; });
  return random.strided(values, {batch, count, 5});
}

template <class T, class S>
void rotated(RandomInputs& random) {
  const int64_t batch = random.size(2), rows = random.size(7), columns = random.size(10);
  run(RotatedIou<T>{batch, rows, columns, rotated_boxes<T>(random, batch, rows),
                    rotated_boxes<T>(random, batch, columns), random.output<T>(batch * rows * columns)});

  const int64_t count = random.size(10), group_count = random.size(6);
  const int64_t* ids = random.array<int64_t>(count, [&](int64_t) { return random.below(group_count); });
  const auto groups = random.below(2) ? Strided<const int64_t, 1>{} : random.strided(ids, {count});
  run(RotatedNms<T>{{count, rotated_boxes<T>(random, 1, count)[0], random.uniform<T>({count}, -1, 1), groups,
                     T(random.iou_threshold()), random.output<int64_t>(count), random.output<int64_t>()}});
}

FASTDET_CHECK(rotated)

}  // namespace
}  // namespace fastdet::check
