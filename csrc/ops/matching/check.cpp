#include "core/check/random_inputs.h"
#include "ops/matching/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void matching(RandomInputs& random) {
  const int64_t batch = random.size(2), count = random.size(12);
  run(MatchPriors<T>{{count, random.priors<T>(count), random.truths<T>(batch, 20), T(random.iou_threshold())},
                     random.output<int64_t>(batch * count)});
}

FASTDET_CHECK(matching)

}  // namespace
}  // namespace fastdet::check
