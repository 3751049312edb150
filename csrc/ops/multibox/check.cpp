#include "ops/coding/check.h"

#include "core/check/random_inputs.h"
#include "ops/multibox/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void multibox(RandomInputs& random) {
  const auto outputs = random_ssd_outputs<T, S>(random);
  const int64_t batch = outputs.batch, count = outputs.prior_count;
  const Matching<T> matching{count, outputs.priors, random.truths<T>(batch, outputs.columns - 1),
                             T(random.iou_threshold())};
  const MultiboxLoss<T, S> loss{outputs,
                                matching,
                                random.one_of({0.0, 0.5, 3.0, 1e9}),
                                random.output<T>(),
                                random.output<T>(),
                                random.output<int32_t>(batch * count),
                                random.output<T>()};
  run(loss);
  if (count == 0) return;
  const auto any_role = [&](int64_t) { return int32_t(random.below(99)) - 9; };
  const int32_t* roles = random.below(4) ? loss.roles : random.array<int32_t>(batch * count, any_role);
  run(MultiboxLossBackward<T, S>{random.scalar<T>(), random.scalar<T>(), outputs, matching.truths, roles,
                                 loss.normalizer, random.gradient<S>(batch, count, 4),
                                 random.gradient<S>(batch, count, outputs.columns)});
}

FASTDET_CHECK(multibox)

}  // namespace
}  // namespace fastdet::check
