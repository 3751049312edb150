// The driver of core/elementwise.h. A thread takes four values at a time, which are one box or four numbers, and moves
// them in one instruction where they lie side by side.
#pragma once

#include "core/cuda/geometry.cuh"
#include "core/elementwise.h"

namespace fastdet::cuda {

constexpr int kQuad = 4;
// A reduction's blocks stride over the quads. Their number is fixed, so that every GPU adds in the same order.
constexpr int64_t kMostSummingBlocks = 2048;

template <class T, int Count>
struct Group {
  T of[Count];
};

// The values from `first` on, with zeros for those at or past `end`.
template <class T, int Count>
__device__ inline Group<T, Count> read_group(const Operand& operand, int64_t first, int64_t end) {
  return with_storage<T>(operand.storage, [&]<class S>(S) {
    Operand::Position position = operand.position_of(first);
    const S* start = operand.address<S>(position);
    Group<T, Count> group = {};
    if (operand.is_run(position, Count) &&
        reinterpret_cast<uintptr_t>(start) % alignof(Aligned<Group<S, Count>>) == 0) {
      const Group<S, Count> stored = load(reinterpret_cast<const Group<S, Count>*>(start));
#pragma unroll
      for (int slot = 0; slot < Count; ++slot) group.of[slot] = T(stored.of[slot]);
      return group;
    }
#pragma unroll
    for (int slot = 0; slot < Count; ++slot) {
      if (first + slot < end) group.of[slot] = T(*operand.address<S>(position));
      if (++position.column == operand.columns) position = operand.next_row(position);
    }
    return group;
  });
}

// To a contiguous output.
template <class T, int Count>
__device__ inline void write_group(void* array, Storage storage, int64_t first, int64_t end,
                                   const Group<T, Count>& group) {
  with_storage<T>(storage, [&]<class S>(S) {
    S* start = static_cast<S*>(array) + first;
    Group<S, Count> stored;
#pragma unroll
    for (int slot = 0; slot < Count; ++slot) stored.of[slot] = S(group.of[slot]);
    if (first + Count <= end) return store(reinterpret_cast<Group<S, Count>*>(start), stored);
#pragma unroll
    for (int slot = 0; slot < Count; ++slot) {
      if (first + slot < end) start[slot] = stored.of[slot];
    }
  });
}

template <int Width, class T>
__device__ inline auto item_in(const Group<T, kQuad>& quad, int item) {
  if constexpr (Width == 1) {
    return quad.of[item];
  } else {
    return Box<T>{quad.of[0], quad.of[1], quad.of[2], quad.of[3]};
  }
}

template <class T>
__device__ inline void set_item(Group<T, kQuad>& quad, int item, T number) {
  quad.of[item] = number;
}

template <class T>
__device__ inline void set_item(Group<T, kQuad>& quad, int, const Box<T>& box) {
  quad = {{box.x1, box.y1, box.x2, box.y2}};
}

// Each block leaves its sum in `sums`, or in the result if it is the only block.
template <class Formula>
__global__ void __launch_bounds__(kBlock)
    elementwise_loss_kernel(ElementwiseLoss<Formula> problem, int64_t blocks, double* sums) {
  using T = typename Formula::Scalar;
  constexpr int kWidth = Formula::kWidth, kItems = kQuad / kWidth;
  const int64_t values = problem.items * kWidth;
  double sum = 0;
  for (int64_t quad = global_thread(); quad * kQuad < values; quad += blocks * kBlock) {
    const auto first = read_group<T, kQuad>(problem.first, quad * kQuad, values);
    const auto second = read_group<T, kQuad>(problem.second, quad * kQuad, values);
    Group<T, kItems> losses;
    T quad_sum = 0;
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      losses.of[item] = problem.formula.loss(item_in<kWidth>(first, item), item_in<kWidth>(second, item));
      if (quad * kItems + item < problem.items) quad_sum += losses.of[item];
    }
    if (problem.reduction == Reduction::kNone) {
      write_group(problem.result, Storage::kComputeType, quad * kItems, problem.items, losses);
    } else {
      sum += quad_sum;
    }
  }
  if (problem.reduction == Reduction::kNone) return;
  sum = block_sum(sum);
  if (threadIdx.x == 0 && blocks == 1) *problem.result = T(sum / problem.divisor());
  if (threadIdx.x == 0 && blocks > 1) sums[blockIdx.x] = sum;
}

template <class Formula>
__global__ void __launch_bounds__(kBlock)
    elementwise_total_kernel(ElementwiseLoss<Formula> problem, int64_t blocks, const double* sums) {
  double sum = 0;
  for (int64_t block = threadIdx.x; block < blocks; block += kBlock) sum += sums[block];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *problem.result = typename Formula::Scalar(sum / problem.divisor());
}

template <class Formula>
void solve(Device& device, const ElementwiseLoss<Formula>& problem) {
  int64_t blocks = divide_up(problem.items * Formula::kWidth, kQuad * kBlock);
  const bool reduces = problem.reduction != Reduction::kNone;
  if (reduces) blocks = at_least<int64_t>(at_most(blocks, kMostSummingBlocks), 1);
  double* sums = reduces && blocks > 1 ? device.allocate<double>(blocks) : nullptr;
  device.launch(elementwise_loss_kernel<Formula>, blocks, kBlock, problem, blocks, sums);
  if (sums) device.launch(elementwise_total_kernel<Formula>, 1, kBlock, problem, blocks, sums);
}

template <bool ForSecond, class Formula>
__global__ void __launch_bounds__(kBlock)
    elementwise_backward_kernel(ElementwiseBackward<Formula> problem, typename Formula::Scalar scale) {
  using T = typename Formula::Scalar;
  constexpr int kWidth = Formula::kWidth, kItems = kQuad / kWidth;
  const int64_t values = problem.items * kWidth, quad = global_thread();
  if (quad * kQuad >= values) return;
  const auto first = read_group<T, kQuad>(problem.first, quad * kQuad, values);
  const auto second = read_group<T, kQuad>(problem.second, quad * kQuad, values);
  const auto upstream = read_group<T, kItems>(problem.upstream, quad * kItems, problem.items);
  Group<T, kQuad> by_first, by_second;
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    const auto gradients = problem.formula.gradients(item_in<kWidth>(first, item), item_in<kWidth>(second, item),
                                                     upstream.of[item] * scale);
    set_item(by_first, item, gradients.first);
    set_item(by_second, item, gradients.second);
  }
  write_group(problem.first_gradient, problem.first.storage, quad * kQuad, values, by_first);
  if constexpr (ForSecond)
    write_group(problem.second_gradient, problem.second.storage, quad * kQuad, values, by_second);
}

template <class Formula>
void solve(Device& device, const ElementwiseBackward<Formula>& problem) {
  const auto kernel = problem.second_gradient ? elementwise_backward_kernel<true, Formula>
                                              : elementwise_backward_kernel<false, Formula>;
  device.launch(kernel, divide_up(problem.items * Formula::kWidth, kQuad * kBlock), kBlock, problem,
                typename Formula::Scalar(1 / problem.divisor()));
}

}  // namespace fastdet::cuda
