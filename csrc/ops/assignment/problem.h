// linear_assignment and match_queries: their problems, and the arithmetic that the CPU and CUDA kernels share.
// fastdet/ops/assignment/reference.py explains the search, which every kernel follows addition by addition.
#pragma once

#include "core/iou_variants.h"
#include "core/logistic.h"
#include "core/problem.h"

namespace fastdet {

template <class T, class S>
struct LinearAssignment {
  int64_t batch, row_count, column_count;
  Strided<const S, 3> cost;  // [batch, row_count, column_count]
  const int64_t* counts;     // [batch], or null
  int64_t* rows;             // [batch, column_count]

  FASTDET_INLINE int64_t columns_of(int64_t index) const {
    return counts ? at_most(at_least<int64_t>(counts[index], 0), column_count) : column_count;
  }
};

template <class T>
struct MatchingCost {
  bool is_centred, is_focal;
  T class_weight, l1_weight, giou_weight, alpha, gamma;
};

template <class T, class S>
struct MatchQueries {
  int64_t layers, query_count, classes;
  Strided<const S, 4> logits;     // [layers, batch, query_count, classes]
  Strided<const T, 4> predicted;  // [layers, batch, query_count, 4]
  Truths<T> truths;
  MatchingCost<T> cost;
  int64_t* queries;  // [layers, batch, truths.count]
};

// In place of an agent or a task.
constexpr int kNobody = -1;

// Lanes. Infinity, a missing edge, in place of a cost that is not finite or whose sums could overflow.
template <class T>
FASTDET_INLINE T usable_or_infinite(T cost) {
  constexpr ScalarOf<T> kLargest = sizeof(ScalarOf<T>) == 4 ? 0x1.fffffep127 : 1e280;
  return larger(cost, -cost) <= kLargest ? cost : T{} + ScalarOf<T>(INFINITY);
}

// Gives the task `end` to the agent that reached it, that agent's task to the one before, and so on back to the root.
// If `end` had an owner, that agent goes without.
template <class Index>
FASTDET_INLINE void augment(int end, const Index* reached_from, int* task_of, int* owners) {
  if (owners[end] != kNobody) task_of[owners[end]] = kNobody;
  while (end != kNobody) {
    const int agent = owners[end] = int(reached_from[end]), released = task_of[agent];
    task_of[agent] = end;
    end = released;
  }
}

// The last resort: the agents that went without take the free tasks, in order.
FASTDET_INLINE void pair_leftovers(int agents, int* task_of, int* owners) {
  for (int agent = 0, task = 0; agent < agents; ++agent) {
    if (task_of[agent] != kNobody) continue;
    while (owners[task] != kNobody) ++task;
    owners[task_of[agent] = task] = agent;
  }
}

// Lanes. A box as L1 and GIoU need it.
template <class T>
struct MatchedBox {
  Centred<T> centred;
  MeasuredBox<T> measured;
};

// Lanes. From four numbers in either format.
template <class T>
FASTDET_INLINE MatchedBox<T> in_both_formats(const Box<T>& row, bool is_centred) {
  const Centred<T> as_given{row.x1, row.y1, row.x2, row.y2};
  if (is_centred) return {as_given, measure<IouKind::kGeneralized>(corners(as_given))};
  return {{(row.x1 + row.x2) / 2, (row.y1 + row.y2) / 2, row.x2 - row.x1, row.y2 - row.y1},
          measure<IouKind::kGeneralized>(row)};
}

// Lanes.
template <class T>
FASTDET_INLINE T focal_cost(T logit, ScalarOf<T> alpha, ScalarOf<T> gamma) {
  constexpr ScalarOf<T> kEpsilon = 1e-8, kSmallestNormal = smallest_normal<ScalarOf<T>>();
  const Logistic<T> terms = logistic(logit);
  const T present = terms.sigmoid, absent = terms.sigmoid_of_negated;
  T present_power = present * present, absent_power = absent * absent;
  if (gamma != 2) {
    present_power = exponential(gamma * logarithm(at_least(present, T{} + kSmallestNormal)));
    absent_power = exponential(gamma * logarithm(at_least(absent, T{} + kSmallestNormal)));
  }
  return (1 - alpha) * present_power * logarithm(absent + kEpsilon) -
         alpha * absent_power * logarithm(present + kEpsilon);
}

// Lanes.
template <class T>
FASTDET_INLINE T pair_cost(const MatchedBox<T>& query, const MatchedBox<T>& truth, T class_cost,
                           const MatchingCost<ScalarOf<T>>& cost) {
  const Centred<T>&a = query.centred, &b = truth.centred;
  const T x = a.x - b.x, y = a.y - b.y, w = a.w - b.w, h = a.h - b.h;
  const T l1 = (larger(x, -x) + larger(y, -y)) + (larger(w, -w) + larger(h, -h));
  const T giou = IouPair<IouKind::kGeneralized, T>(query.measured, truth.measured).value;
  return (cost.l1_weight * l1 + cost.class_weight * class_cost) - cost.giou_weight * giou;
}

}  // namespace fastdet
