// One block's solver of an assignment problem. A step of the search gives each thread a task, and ends in one
// reduction. Costs come from a function, so nothing holds their matrix, and the state takes 40 bytes a task.
#pragma once

#include "core/cuda/collectives.cuh"
#include "ops/assignment/problem.h"

namespace fastdet::cuda {

constexpr int kSolverBlock = 512;
// With up to this many rows and columns, the state lies in shared memory.
constexpr int kSharedSide = 1024;
constexpr int kStateWords = 5;

// How a kernel with a block for each problem is launched, and where the blocks keep a state that is too large to share.
struct SolverLayout {
  SolverLayout(Device& device, int64_t problems, int64_t rows, int64_t columns)
      : side(at_least(rows, columns)),
        threads(int(at_most<int64_t>(round_up(side, kWarp), kSolverBlock))),
        scratch(side > kSharedSide ? device.allocate<double>(problems * kStateWords * side) : nullptr) {}

  int64_t side;
  int threads;
  double* scratch;
};

// A task's claim to be the next. Higher is better, and all zeros is no task.
struct Claim {
  uint64_t nearness;
  unsigned preference;  // for a free task, and then for a lower index

  __device__ static Claim of(double distance, bool is_free, int task) {
    return {~order_key(distance), unsigned(is_free) << 31 | unsigned(INT32_MAX - task)};
  }
  __device__ double distance() const { return from_order_key<double>(~nearness); }
  __device__ int task() const { return INT32_MAX - int(preference & INT32_MAX); }

  __device__ bool beats(const Claim& other) const {
    return nearness > other.nearness || (nearness == other.nearness && preference > other.preference);
  }
};

__device__ inline unsigned warp_highest_word(unsigned word) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, word);
#else
  return warp_max(word);
#endif
}

// Word by word from the top, among the lanes that still lead.
__device__ inline Claim warp_best(Claim own) {
  const unsigned high = warp_highest_word(unsigned(own.nearness >> 32));
  const unsigned low = warp_highest_word(own.nearness >> 32 == high ? unsigned(own.nearness) : 0);
  const uint64_t nearness = uint64_t(high) << 32 | low;
  return {nearness, warp_highest_word(own.nearness == nearness ? own.preference : 0)};
}

// All threads of the block make every call. During a search, only a task's own thread touches its dual and distance.
class Solver {
 public:
  template <class TakesPart>
  __device__ Solver(const SolverLayout& layout, int rows, int columns, TakesPart takes_part) : columns_(columns) {
    __shared__ double shared[kStateWords * kSharedSide];
    const int64_t side = layout.side;
    task_duals_ = layout.scratch ? layout.scratch + int64_t(blockIdx.x) * kStateWords * side : shared;
    agent_duals_ = task_duals_ + side, distances_ = agent_duals_ + side;
    row_of_ = reinterpret_cast<int*>(distances_ + side);
    int* column_of = row_of_ + side;
    reached_from_ = column_of + side, is_closed_ = reached_from_ + side;

    int present = 0;
    for (int index = threadIdx.x; index < side; index += blockDim.x) {
      const bool is_present = index < columns && takes_part(index);
      present += is_present;
      row_of_[index] = is_present ? kNobody : kPadding;
      column_of[index] = kNobody;
      task_duals_[index] = 0;
    }
    rows_are_agents_ = rows < block_sum(present);
    agents_ = rows_are_agents_ ? rows : columns, tasks_ = rows_are_agents_ ? columns : rows;
    task_of_ = rows_are_agents_ ? column_of : row_of_, owners_ = rows_are_agents_ ? row_of_ : column_of;
  }

  // Writes each column's row, given `cost(row, column)`.
  template <class Cost>
  __device__ void solve(Cost cost, int64_t* result) {
    for (int root = 0; root < agents_; ++root) {
      if (task_of_[root] != kPadding) add(cost, root);
    }
    __syncthreads();
    if (threadIdx.x == 0) pair_leftovers(agents_, task_of_, owners_);
    __syncthreads();
    for (int column = threadIdx.x; column < columns_; column += blockDim.x) {
      result[column] = at_least(row_of_[column], kNobody);
    }
  }

 private:
  static constexpr int kPadding = -2;

  // Closes a task, shortens the distances by the paths through its owner, and finds the nearest open task.
  template <class Cost>
  __device__ Claim relax(Cost cost, int closing, int agent, double offset) {
    const bool is_root = closing == kNobody;
    Claim best{};
    for (int task = threadIdx.x; task < tasks_; task += blockDim.x) {
      if (is_root || task == closing) is_closed_[task] = !is_root;
      const int owner = owners_[task];
      if (is_closed_[task] || owner == kPadding) continue;
      const double own = usable_or_infinite(cost(rows_are_agents_ ? agent : task, rows_are_agents_ ? task : agent));
      const double through = (own + offset) - task_duals_[task];
      if (is_root || through < distances_[task]) distances_[task] = through, reached_from_[task] = agent;
      const Claim claim = Claim::of(distances_[task], owner == kNobody, task);
      if (distances_[task] < INFINITY && claim.beats(best)) best = claim;
    }
    return warp_best(share_between_warps(warp_best(best)));
  }

  template <class Cost>
  __device__ void add(Cost cost, int root) {
    int task = kNobody, agent = root, end = kNobody;
    double offset = 0, lowest_offset = 0, end_distance = 0;
    while (agent != kNobody) {
      const Claim nearest = relax(cost, task, agent, offset);
      if (nearest.nearness == 0) break;
      task = nearest.task(), agent = owners_[task];
      // A free task ends the path, whatever it costs.
      offset = agent == kNobody ? -double(INFINITY) : nearest.distance() - agent_duals_[agent];
      if (offset < lowest_offset) end = task, end_distance = nearest.distance(), lowest_offset = offset;
    }
    if (end == kNobody) return;

    for (task = threadIdx.x; task < tasks_; task += blockDim.x) {
      if (!is_closed_[task]) continue;
      const double slack = at_least(end_distance - distances_[task], 0.0);
      task_duals_[task] -= slack;
      agent_duals_[owners_[task]] += slack;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      agent_duals_[root] = end_distance;
      augment(end, reached_from_, task_of_, owners_);
    }
    __syncthreads();
  }

  bool rows_are_agents_;
  int columns_, agents_, tasks_;
  double *task_duals_, *agent_duals_, *distances_;
  int *row_of_, *task_of_, *owners_, *reached_from_, *is_closed_;
};

}  // namespace fastdet::cuda
