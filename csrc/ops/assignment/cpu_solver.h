// One thread's solver of assignment problems.
//
// A step of the search is one branch-free pass over an agent's row of costs. It also leaves the lowest distances of
// each group of tasks, so that finding the nearest task reads only the groups that hold it. A closed task's distance is
// NaN, which no comparison picks and no minimum takes.
#pragma once

#include "core/cpu/tiles.h"
#include "ops/assignment/problem.h"

namespace fastdet::FASTDET_ISA {

template <class T>
class Solver {
 public:
  // Starts a problem with 1 <= agents <= tasks. All its costs must then be set.
  void resize(int64_t agents, int64_t tasks) {
    agents_ = agents, tasks_ = tasks, groups_ = divide_up(tasks, kGroup), width_ = groups_ * kGroup;
    costs_.reserve(agents * width_);
    for (Buffer<double>* array : {&task_duals_, &distances_, &group_lowest_}) array->reserve(width_);
    agent_duals_.reserve(agents), task_of_.reserve(agents), closed_.reserve(agents), tile_.reserve(agents);
    owners_.reserve(width_), reached_from_.reserve(width_), free_tasks_.reserve(groups_), tied_groups_.reserve(groups_);
    for (int64_t agent = 1; agent <= agents; ++agent) fill(costs_ + agent * width_ - kGroup, kGroup, T(0));
  }

  // For a vector of tasks from a multiple of the lanes on.
  FASTDET_INLINE void set_costs(int64_t agent, int64_t first_task, Lanes<T> costs) {
    store(costs_ + agent * width_ + first_task, usable_or_infinite(costs));
  }

  // From `costs [tasks, count]`, for the agents from `first_agent` on.
  template <class S>
  void set_costs(int64_t first_agent, int64_t count, Strided<const S, 2> costs) {
    for (int64_t first = 0; first < tasks_; first += kLanes<T>) {
      read_tile<T>(costs, first, tasks_, count, tile_.data());
      for (int64_t index = 0; index < count; ++index) set_costs(first_agent + index, first, tile_[index]);
    }
  }

  void solve() {
    fill<double>(task_duals_, tasks_, 0);
    fill<double>(task_duals_ + tasks_, width_ - tasks_, kClosed);  // keeps the padding out of reach
    fill<int>(task_of_, agents_, kNobody);
    fill<int>(owners_, tasks_, kNobody);
    fill<Group>(free_tasks_, groups_, ~Group(0));
    for (int root = 0; root < agents_; ++root) add(root);
    pair_leftovers(agents_, task_of_, owners_);
  }

  const int* task_of() const { return task_of_; }
  const int* owners() const { return owners_; }

 private:
  using Doubles = Lanes<double>;
  using Group = uint32_t;  // a bit for each task
  static constexpr int kGroup = 32, kStep = kLanes<double>;
  static constexpr double kClosed = __builtin_nan(""), kUnreached = kInfinity<double>;

  struct Reached {
    int task;
    double distance;
  };

  // Shortens the distances by the paths through an agent, and returns the lowest.
  template <bool IsRoot>
  FASTDET_INLINE double relax(int agent, double offset) {
    const T* costs = costs_ + agent * width_;
    const double* duals = task_duals_;
    double *distances = distances_, *group_lowest = group_lowest_;
    int64_t* reached_from = reached_from_;
    const Integers<double> agents = broadcast<int64_t>(agent);
    Doubles lowest = broadcast(kUnreached);
    for (int64_t group = 0, groups = groups_; group < groups; ++group) {
      Doubles own_lowest = broadcast(kUnreached);
#pragma GCC unroll 16
      for (int64_t task = group * kGroup, left = kGroup; left > 0; task += kStep, left -= kStep) {
        Doubles through = (load_doubles(costs + task) + offset) - load(duals + task);
        if constexpr (IsRoot) {
          store(reached_from + task, agents);
        } else {
          const Doubles before = load(distances + task);
          store(reached_from + task, through < before ? agents : load(reached_from + task));
          through = at_most(before, through);
        }
        store(distances + task, through);
        own_lowest = at_most(own_lowest, through);
      }
      store(group_lowest + group * kStep, own_lowest);
      lowest = at_most(lowest, own_lowest);
    }
    return lowest_lane(lowest);
  }

  // The first free task at this distance, or else the first.
  FASTDET_INLINE int task_at(double distance) const {
    int* tied_groups = tied_groups_;
    int count = 0, first = kNobody;
    for (int group = 0, groups = groups_; group < groups; ++group) {
      tied_groups[count] = group;
      count += lanes_where(load(group_lowest_ + int64_t(group) * kStep) == distance) != 0;
    }
    for (int index = 0; index < count; ++index) {
      const int group = tied_groups[index], start = group * kGroup;
      Group tied = 0;
      for (int task = 0; task < kGroup; task += kStep) {
        tied |= lanes_where(load(distances_ + start + task) == distance) << task;
      }
      if (const Group free = tied & free_tasks_[group]) return start + lowest_of(free);
      if (index == 0) first = start + lowest_of(tied);
    }
    return first;
  }

  void add(int root) {
    Reached end{kNobody, 0};
    int closed = 0;
    double lowest_offset = 0;
    for (double distance = relax<true>(root, 0); distance < kUnreached;) {
      const int task = task_at(distance), agent = owners_[task];
      if (agent == kNobody) {
        end = {task, distance};
        break;
      }
      closed_[closed++] = {task, distance};
      distances_[task] = kClosed;
      const double offset = distance - agent_duals_[agent];
      if (offset < lowest_offset) end = {task, distance}, lowest_offset = offset;
      distance = relax<false>(agent, offset);
    }
    if (end.task == kNobody) return;

    for (int index = 0; index < closed; ++index) {
      const auto [task, distance] = closed_[index];
      const double slack = at_least(end.distance - distance, 0.0);
      task_duals_[task] -= slack;
      agent_duals_[owners_[task]] += slack;
    }
    agent_duals_[root] = end.distance;
    free_tasks_[end.task / kGroup] &= ~(Group(1) << end.task % kGroup);
    augment(end.task, reached_from_.data(), task_of_, owners_);
  }

  int64_t agents_ = 0, tasks_ = 0, groups_ = 0, width_ = 0;
  Buffer<T> costs_;  // [agents, width]
  Buffer<Lanes<T>> tile_;
  Buffer<double> agent_duals_, task_duals_, distances_, group_lowest_;
  Buffer<int> task_of_, owners_, tied_groups_;
  Buffer<int64_t> reached_from_;  // as wide as a distance, so that one mask serves both
  Buffer<Group> free_tasks_;
  Buffer<Reached> closed_;
};

}  // namespace fastdet::FASTDET_ISA
