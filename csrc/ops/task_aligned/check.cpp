#include "core/check/random_inputs.h"
#include "ops/task_aligned/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void task_aligned(RandomInputs& random) {
  const int64_t batch = random.size_or_zero(2), count = random.size_or_zero(10), classes = random.size_or_zero(5);
  const int bins = random.one_of({1, 1, 2, 16, 19});
  const AnchorFreeHead<T, S> head{
      batch,
      count,
      classes,
      bins,
      random.uniform<S>({batch, count, int64_t(4 * bins)}, -1, 5),
      random.uniform<S>({batch, count, classes}, -6, 3),
      random.uniform<T>({count, int64_t(2)}, 0, 1),
      random.uniform<T>({count}, 0.005, 0.05),
      random.below(2) ? random.values<T>(classes, [](int64_t n) { return n % 3; }) : nullptr,
      random.one_of<T>({0, 1}),
      random.one_of<T>({0, 2})};
  const Truths<T> truths = random.truths<T>(batch, classes);
  const AlignmentRule<T> rule{random.size(6),
                              random.one_of<int64_t>({0, 1, 5}),
                              random.one_of<T>({0, 0.5, 1}),
                              random.one_of<T>({0, 1, 6}),
                              T(0.125),
                              random.one_of<T>({0, 0.0625, 0.125}),
                              T(0x1p-30)};
  const int64_t rows = batch * count;
  const TaskAlignedLoss<T, S> loss{head,
                                   truths,
                                   rule,
                                   random.output<T>(),
                                   random.output<T>(),
                                   random.output<T>(),
                                   random.output<int64_t>(rows),
                                   random.output<T>(rows),
                                   random.output<T>()};
  run(loss);
  if (rows == 0) return;
  const auto any_match = [&](int64_t) { return int64_t(random.below(99)) - 9; };
  const int64_t* matches = random.below(4) ? loss.matches : random.array<int64_t>(rows, any_match);
  run(TaskAlignedLossBackward<T, S>{random.scalar<T>(), random.scalar<T>(), random.scalar<T>(), matches, loss.targets,
                                    loss.normalizer, head, truths, random.gradient<S>(batch, count, 4 * bins),
                                    random.gradient<S>(batch, count, classes)});
  run(AssignTaskAligned<T, S>{
      {count, classes, random.uniform<S>({batch, count, classes}, 0, 1), false, head.points, truths, rule},
      random.boxes<T>(batch, count),
      random.output<int64_t>(rows),
      random.output<T>(rows)});
}

FASTDET_CHECK(task_aligned)

}  // namespace
}  // namespace fastdet::check
