#include "core/check/random_inputs.h"
#include "ops/anchor_matching/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void anchor_matching(RandomInputs& random) {
  const int64_t batch = random.size(2), count = random.size(14);
  const double high = random.iou_threshold(), low = high * random.one_of({0.0, 0.8, 1.0});
  run(MatchAnchors<T>{count, random.boxes<T>(1, count)[0], random.truths<T>(batch, 20), T(high), T(low),
                      random.below(4) > 0, random.output<int64_t>(batch * count)});
}

FASTDET_CHECK(anchor_matching)

}  // namespace
}  // namespace fastdet::check
