// soft_nms, in rounds that each keep many boxes at once.
//
// Scores only fall. So a box that outscores every undecided box which could lower it already has its final score. A
// round keeps all such boxes, and then lowers the others' scores by them. A warp takes each undecided box.
#include "core/cuda/geometry.cuh"
#include "core/cuda/selection.cuh"
#include "ops/soft_suppression/problem.h"

namespace fastdet::cuda {
namespace {

constexpr int kRoundsPerWait = 8;  // a round with nothing left to decide costs less than asking
constexpr int kGone = -1;

enum Counter { kUndecided, kKept };

template <class T>
struct SoftNmsState {
  T* current;    // the scores of the undecided boxes, and otherwise kGone
  T* finals;     // the scores of the kept boxes, and otherwise kGone
  bool* chosen;  // kept in this round
  int* counters;
};

template <class T>
__global__ void soft_start_kernel(SoftNms<T> problem, SoftNmsState<T> state) {
  const int64_t row = global_thread();
  if (row >= problem.count) return;
  const T score = problem.scores[row];
  const bool takes_part = score >= problem.decay.score_threshold && is_finite(load_row<Box, T>(problem.boxes, row));
  state.current[row] = takes_part ? score : T(kGone);
  state.finals[row] = kGone;
}

// The IoU of this box with another row's, or 0 if they do not lower each other's scores.
template <class T>
__device__ inline T effective_iou(const SoftNms<T>& problem, int row, const Box<T>& box, int other) {
  if (problem.groups.data && problem.groups[row] != problem.groups[other]) return 0;
  const Box<T> other_box = load_row<Box, T>(problem.boxes, other);
  const T overlap = iou(box, area(box), other_box, area(other_box));
  return problem.decay.is_gaussian || overlap >= problem.decay.iou_threshold ? overlap : T(0);
}

template <class T>
__global__ void __launch_bounds__(kBlock) soft_choose_kernel(SoftNms<T> problem, SoftNmsState<T> state) {
  if (global_thread() == 0) state.counters[kUndecided] = 0;
  if (global_thread() / kWarp >= problem.count) return;
  const int row = int(global_thread() / kWarp);
  const T score = state.current[row];
  const Box<T> box = load_row<Box, T>(problem.boxes, row);
  bool is_best = score != kGone;
  if (is_best) {
    bool is_beaten = false;
#pragma unroll 4
    for (int other = lane(); other < problem.count; other += kWarp) {
      is_beaten |=
          rank_of(state.current[other], other) > rank_of(score, row) && effective_iou(problem, row, box, other) > 0;
    }
    is_best = !vote(is_beaten);
  }
  if (lane() == 0) state.chosen[row] = is_best;
}

template <class T>
__global__ void __launch_bounds__(kBlock) soft_decay_kernel(SoftNms<T> problem, SoftNmsState<T> state) {
  if (global_thread() / kWarp >= problem.count) return;
  const int row = int(global_thread() / kWarp);
  const T score = state.current[row];
  if (vote(score == kGone)) return;  // also keeps lane 0 from writing before the others have read
  if (state.chosen[row]) {
    if (lane() != 0) return;
    state.finals[row] = score;
    state.current[row] = kGone;
    atomicAdd(state.counters + kKept, 1);
    return;
  }
  const Box<T> box = load_row<Box, T>(problem.boxes, row);
  T weight = 1;
#pragma unroll 4
  for (int other = lane(); other < problem.count; other += kWarp) {
    const T overlap = state.chosen[other] ? effective_iou(problem, row, box, other) : T(0);
    if (overlap > 0) weight *= decay_weight(overlap, problem.decay);
  }
  const T lowered = score * warp_reduce(weight, [](T a, T b) { return a * b; });
  if (lane() != 0) return;
  const bool stays = lowered >= problem.decay.score_threshold;
  state.current[row] = stays ? lowered : T(kGone);
  if (stays) atomicAdd(state.counters + kUndecided, 1);
}

template <class T>
__global__ void soft_keys_kernel(const T* finals, int count, OrderKey<T>* keys, int* rows) {
  const int64_t row = global_thread();
  if (row < count) keys[row] = ~order_key(finals[row]), rows[row] = int(row);
}

template <class T>
__global__ void soft_collect_kernel(SoftNms<T> problem, const T* finals, const int* order) {
  const int64_t rank = global_thread();
  if (rank < problem.count) problem.kept[rank] = order[rank], problem.kept_scores[rank] = finals[order[rank]];
}

template <class T>
void solve(Device& device, const SoftNms<T>& problem) {
  const int count = int(problem.count);
  const int64_t blocks = divide_up(count, kBlock), warp_blocks = divide_up(count, kBlock / kWarp);
  const SoftNmsState<T> state{device.allocate<T>(count), device.allocate<T>(count), device.allocate<bool>(count),
                              device.allocate_zeros<int>(2)};
  device.launch(soft_start_kernel<T>, blocks, kBlock, problem, state);
  do {
    for (int round = 0; round < smaller(kRoundsPerWait, count); ++round) {
      device.launch(soft_choose_kernel<T>, warp_blocks, kBlock, problem, state);
      device.launch(soft_decay_kernel<T>, warp_blocks, kBlock, problem, state);
    }
  } while (device.wait_for(state.counters + kUndecided) > 0);

  OrderKey<T>* keys = device.allocate<OrderKey<T>>(count);
  int* rows = device.allocate<int>(count);
  device.launch(soft_keys_kernel<T>, blocks, kBlock, state.finals, count, keys, rows);
  device.launch(soft_collect_kernel<T>, blocks, kBlock, problem, state.finals,
                device.stable_sort_by_key(keys, rows, count));
  *problem.kept_count = device.wait_for(state.counters + kKept);
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_COMPUTE_KERNELS(SoftNms)
