// Random runs of a loss on the elementwise driver.
#pragma once

#include "core/check/random_inputs.h"
#include "core/elementwise.h"

namespace fastdet::check {

template <class S>
Operand operand_of(Strided<const S, 3> view, int64_t rows, int64_t columns) {
  const Storage storage = std::is_same_v<S, Half>       ? Storage::kHalf
                          : std::is_same_v<S, BFloat16> ? Storage::kBFloat16
                                                        : Storage::kComputeType;
  return {view.data, storage, rows, columns, {view.strides[0], view.strides[1], view.strides[2]}};
}

// The first operand has the storage type and the second the compute type. Both are [batch, rows, columns].
template <class Formula, class S, class T>
void elementwise(RandomInputs& random, const Formula& formula, const int64_t (&shape)[3], Strided<const S, 3> first,
                 Strided<const T, 3> second) {
  const auto [batch, rows, columns] = shape;
  const int64_t values = batch * rows * columns, items = values / Formula::kWidth;
  const Comparison<Formula> comparison{formula, items, operand_of(first, rows, columns),
                                       operand_of(second, rows, columns), Reduction(random.below(3))};
  run(ElementwiseLoss<Formula>{comparison, random.output<T>(comparison.reduction == Reduction::kNone ? items : 1)});
  run(ElementwiseBackward<Formula>{comparison, operand_of(random.uniform<T>({1, 1, items}, -1, 1), 1, items),
                                   random.output<S>(values), random.below(2) ? random.output<T>(values) : nullptr});
}

}  // namespace fastdet::check
