#include "core/check/elementwise.h"
#include "ops/focal/dense.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void focal(RandomInputs& random) {
  const int64_t batch = random.size(2), rows = random.size_or_zero(11), classes = random.size_or_zero(6);
  const int64_t bad = random.below(8) == 0;
  const double spread = random.one_of({1.0, 8.0, 120.0});
  const auto any_class = [&](int64_t) { return int64_t(random.below(classes + 2 + 4 * bad)) - 2 - 2 * bad; };
  const FocalInputs<T, S> inputs{batch,
                                 rows,
                                 classes,
                                 random.uniform<S>({batch, rows, classes}, -spread, spread),
                                 random.strided(random.array<int64_t>(batch * rows, any_class), {batch, rows}),
                                 {T(0.25), T(0.75), T(random.one_of({2.0, 2.0, 0.0, 1.5}))}};
  run(FocalLoss<T, S>{inputs, random.output<T>(batch)});
  if (rows * classes == 0) return;
  run(FocalLossBackward<T, S>{random.array<T>(batch, [&](int64_t) { return T(random.fraction()); }), inputs,
                              random.gradient<S>(batch, rows, classes)});
  const auto targets = random.uniform<T>({batch, rows, classes}, 0, 1);
  with_dense_focal_loss(inputs.settings, [&](const auto& formula) {
    elementwise(random, formula, {batch, rows, classes}, inputs.logits, targets);
  });
}

FASTDET_CHECK(focal)

}  // namespace
}  // namespace fastdet::check
