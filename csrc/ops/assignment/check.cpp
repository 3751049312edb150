// Random problems for tools/check_kernels.py.
#include "core/check/random_inputs.h"
#include "ops/assignment/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void assignment(RandomInputs& random) {
  const int64_t batch = random.size(2), rows = random.size_or_zero(8), columns = random.size(7);
  const auto count = [&](int64_t) { return int64_t(random.below(columns + 3)) - 1; };
  run(LinearAssignment<T, S>{
      .batch = batch,
      .row_count = rows,
      .column_count = columns,
      .cost = random.uniform<S>({batch, rows, columns}, -1, 2),
      .counts = random.below(2) ? random.array<int64_t>(batch, count) : nullptr,
      .rows = random.output<int64_t>(batch * columns),
  });

  const int64_t layers = random.size(1), classes = random.size_or_zero(6);
  const Truths<T> truths = random.truths<T>(batch, classes);
  if (truths.count == 0) return;
  run(MatchQueries<T, S>{
      .layers = layers,
      .query_count = rows,
      .classes = classes,
      .logits = random.uniform<S>({layers, batch, rows, classes}, -9, 9),
      .predicted = random.uniform<T>({layers, batch, rows, 4}, 0, 1),
      .truths = truths,
      .cost = {random.below(2) == 0, random.below(2) == 0, 2, 5, 2, 0.25, random.one_of<T>({0, 1.5, 2})},
      .queries = random.output<int64_t>(layers * batch * truths.count),
  });
}

FASTDET_CHECK(assignment)

}  // namespace
}  // namespace fastdet::check
