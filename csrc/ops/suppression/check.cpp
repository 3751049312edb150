#include "core/check/random_inputs.h"
#include "ops/suppression/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void suppression(RandomInputs& random) {
  const int64_t count = 4 * random.size(12) - random.below(4), group_count = random.size(10);
  const uint64_t step = random.one_of<uint64_t>({1, 1000, 0x9e3779b97f4a7c15});
  const int64_t* ids = random.array<int64_t>(count, [&](int64_t) { return random.below(group_count) * step; });
  const auto groups = random.below(2) ? Strided<const int64_t, 1>{} : random.strided(ids, {count});
  int64_t *kept = random.output<int64_t>(count), *kept_count = random.output<int64_t>();
  run(Nms<T>{count, random.boxes<T>(1, count)[0], random.uniform<T>({count}, -1, 1), groups, T(random.iou_threshold()),
             kept, kept_count});
  for (int64_t index = *kept_count; index < count; ++index) kept[index] = 0;  // the rest is the kernel's to scribble on
}

FASTDET_CHECK(suppression)

}  // namespace
}  // namespace fastdet::check
