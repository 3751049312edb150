#include "core/check/random_inputs.h"
#include "ops/soft_suppression/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void soft_suppression(RandomInputs& random) {
  const int64_t count = random.size(10), group_count = random.size(6);
  const auto any_group = [&](int64_t) { return int64_t(random.below(group_count)) - 3; };
  const Strided<const int64_t, 1> groups = random.strided(random.array<int64_t>(count, any_group), {count});
  run(SoftNms<T>{count,
                 random.boxes<T>(1, count)[0],
                 random.uniform<T>({count}, -0.1, 1),
                 random.below(2) ? groups : Strided<const int64_t, 1>{},
                 {random.below(2) == 0, T(0.5), T(random.iou_threshold()), T(random.one_of({0.0, 0.001, 0.3}))},
                 random.output<int64_t>(count),
                 random.output<T>(count),
                 random.output<int64_t>()});
}

FASTDET_CHECK(soft_suppression)

}  // namespace
}  // namespace fastdet::check
