// linear_assignment and match_queries. A thread holds the costs of one problem at a time, and only of the truths that
// are there. match_queries works them out for a tile of queries at once, with one class cost for each label in use.
#include "core/cpu/softmax.h"
#include "ops/assignment/cpu_solver.h"

namespace fastdet::FASTDET_ISA {
namespace {

// Calls `use(worker, index)` with each thread's own Worker. Problems differ widely in how long they take, so each
// thread takes the next when it has finished one.
template <class Worker, class Use>
void for_each_problem(int64_t count, int64_t cycles_each, Use use) {
  int64_t next = 0;
  parallel_for(count, cycles_each, [&](int64_t, int64_t) {
    Worker worker;
    for (int64_t index; (index = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < count;) use(worker, index);
  });
}

template <class S>
Strided<const S, 2> transpose(Strided<const S, 2> matrix) {
  return {matrix.data, {matrix.strides[1], matrix.strides[0]}};
}

template <class T, class S>
void solve(const LinearAssignment<T, S>& problem) {
  const int64_t rows = problem.row_count, width = problem.column_count;
  for_each_problem<Solver<T>>(problem.batch, 500 + rows * width, [&](Solver<T>& solver, int64_t index) {
    int64_t* result = problem.rows + index * width;
    fill<int64_t>(result, width, kNobody);
    const int64_t columns = problem.columns_of(index), agents = at_most(rows, columns);
    if (agents == 0) return;
    const bool rows_are_agents = rows < columns;
    solver.resize(agents, at_least(rows, columns));
    solver.set_costs(0, agents, rows_are_agents ? transpose(problem.cost[index]) : problem.cost[index]);
    solver.solve();
    const int* row_of = rows_are_agents ? solver.owners() : solver.task_of();
    for (int64_t column = 0; column < columns; ++column) result[column] = row_of[column];
  });
}

template <class T, class S>
class QueryMatcher {
 public:
  void match(const MatchQueries<T, S>& problem, int64_t layer, int64_t image, int64_t* result) {
    fill<int64_t>(result, problem.truths.count, kNobody);
    list_truths(problem, image);
    const int64_t queries = problem.query_count, truths = truth_count_, agents = at_most(queries, truths);
    if (agents == 0) return;
    const bool queries_are_agents = queries < truths;
    solver_.resize(agents, at_least(queries, truths));
    if (queries_are_agents) strip_.reserve(truths * kLanes<T>);

    const MatchingCost<T> cost = problem.cost;
    for (int64_t first = 0; first < queries; first += kLanes<T>) {
      find_class_costs(problem, problem.logits[layer][image], first);
      const auto tile =
          in_both_formats(load_tile<Box>(problem.predicted[layer][image], first, queries), cost.is_centred);
      for (int64_t index = 0; index < truths; ++index) {
        const Truth& truth = truths_[index];
        const Lanes<T> costs = pair_cost(tile, broadcast_truth(truth.box), class_costs_[truth.slot], cost);
        queries_are_agents ? store(strip_ + index * kLanes<T>, costs) : solver_.set_costs(index, first, costs);
      }
      if (queries_are_agents) {
        solver_.set_costs(first, at_most<int64_t>(queries - first, kLanes<T>),
                          Strided<const T, 2>{strip_, {kLanes<T>, 1}});
      }
    }
    solver_.solve();
    const int* query_of = queries_are_agents ? solver_.owners() : solver_.task_of();
    for (int64_t index = 0; index < truths; ++index) result[truths_[index].column] = query_of[index];
  }

 private:
  // Slot 0 of the class costs holds NaN, for the labels that name no class.
  struct Truth {
    MatchedBox<T> box;
    int column, slot;
  };

  FASTDET_INLINE static MatchedBox<Lanes<T>> broadcast_truth(const MatchedBox<T>& truth) {
    const auto& [x, y, w, h] = truth.centred;
    const auto& [box, width, height, area, angle, taint] = truth.measured;
    return {CentredTile<T>{broadcast(x), broadcast(y), broadcast(w), broadcast(h)},
            MeasuredBox<Lanes<T>>{broadcast_box(box), broadcast(width), broadcast(height), broadcast(area),
                                  broadcast(angle), broadcast(taint)}};
  }

  void list_truths(const MatchQueries<T, S>& problem, int64_t image) {
    const int64_t count = problem.truths.count;
    truths_.reserve(count), slot_labels_.reserve(count + 1), label_slots_.reserve(problem.classes);
    fill<int>(label_slots_, problem.classes, 0);
    truth_count_ = 0, slot_count_ = 1;
    for (int column = 0; column < count; ++column) {
      const int64_t label = problem.truths.labels[image][column];
      if (label == -1) continue;
      const bool is_bad = is_bad_label(label, problem.classes);
      if (!is_bad && label_slots_[label] == 0) slot_labels_[label_slots_[label] = slot_count_++] = label;
      const Box<T> row = row_as<Box, T>(problem.truths.boxes[image][column]);
      truths_[truth_count_++] = {in_both_formats(row, problem.cost.is_centred), column,
                                 is_bad ? 0 : label_slots_[label]};
    }
    class_costs_.reserve(slot_count_);
    class_costs_[0] = broadcast(T(NAN));
    if (!problem.cost.is_focal) logits_.reserve(problem.classes);
  }

  void find_class_costs(const MatchQueries<T, S>& problem, Strided<const S, 2> logits, int64_t first) {
    if (slot_count_ == 1) return;
    Lanes<T>* costs = class_costs_;
    if (!problem.cost.is_focal) {
      read_tile<T>(logits, first, problem.query_count, problem.classes, logits_.data());
      const Lanes<T> scale = -1 / exponentiate<T>(logits_, problem.classes).sum;
      for (int slot = 1; slot < slot_count_; ++slot) costs[slot] = logits_[slot_labels_[slot]] * scale;
      return;
    }
    // All loads come first, so that their misses in the cache overlap.
    const TileRows<T, S> rows = consecutive_rows<T>(logits, first, problem.query_count);
    for (int slot = 1; slot < slot_count_; ++slot) costs[slot] = rows.column(slot_labels_[slot]);
    const T alpha = problem.cost.alpha, gamma = problem.cost.gamma;
    for (int slot = 1; slot < slot_count_; ++slot) costs[slot] = focal_cost(costs[slot], alpha, gamma);
  }

  Solver<T> solver_;
  int truth_count_ = 0, slot_count_ = 0;
  Buffer<Truth> truths_;
  Buffer<int> slot_labels_, label_slots_;
  Buffer<Lanes<T>> class_costs_, logits_;
  Buffer<T> strip_;  // [truths, lanes]: a tile's costs, where they must be transposed
};

template <class T, class S>
void solve(const MatchQueries<T, S>& problem) {
  const int64_t batch = problem.truths.batch, count = problem.truths.count;
  const int64_t cycles = 500 + problem.query_count * (4 * count + (problem.cost.is_focal ? 0 : problem.classes));
  for_each_problem<QueryMatcher<T, S>>(problem.layers * batch, cycles, [&](QueryMatcher<T, S>& matcher, int64_t index) {
    matcher.match(problem, index / batch, index % batch, problem.queries + index * count);
  });
}

}  // namespace
}  // namespace fastdet::FASTDET_ISA

FASTDET_STORAGE_KERNELS(LinearAssignment)
FASTDET_STORAGE_KERNELS(MatchQueries)
