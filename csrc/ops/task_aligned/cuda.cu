// assign_task_aligned, and around it task_aligned_loss and its gradient.
//
// One launch reads the head's outputs once: it decodes the boxes, and sums each point's cross-entropy as if it were
// background. After the assignment, only the few positives are corrected and have their boxes scored. The gradient
// works alike: one launch writes that of a batch without objects, and the next overwrites the positives'.
#include "ops/task_aligned/cuda.cuh"
#include "ops/task_aligned/regression.h"

namespace fastdet::cuda {
namespace {

template <class T, class S>
__global__ void __launch_bounds__(kBlock) write_targets_kernel(AlignmentPlan<T, S> plan, T* targets) {
  const int64_t row = global_thread();
  if (row < plan.rows()) targets[row] = plan.target(row / plan.point_count, row);
}

template <class T, class S>
void solve(Device& device, const AssignTaskAligned<T, S>& problem) {
  const AlignmentPlan<T, S> plan(device, problem.alignment, problem.predicted, problem.matches);
  assign(device, plan);
  device.launch(write_targets_kernel<T, S>, divide_up(plan.rows(), kBlock), kBlock, plan, problem.targets);
}

// A block that reads whole rows takes a tile of points, with this many threads for each.
constexpr int kParts = kBlock / kWarp;

// A thread's point, and its part: every kParts-th column from this one on.
struct Share {
  int64_t image;
  int point, part;
};

// Neighbouring threads get neighbouring addresses in a matrix with these strides, channels first or last.
template <class S>
__device__ inline Share share_of(const Strided<S, 3>& matrices, int64_t point_count) {
  const unsigned tiles = unsigned(divide_up(point_count, kWarp));
  const int first = int(blockIdx.x % tiles) * kWarp, self = threadIdx.x;
  if (matrices.strides[1] == 1) return {blockIdx.x / tiles, first + lane(), warp()};
  return {blockIdx.x / tiles, first + self / kParts, self % kParts};
}

template <class T, class S>
__global__ void __launch_bounds__(kBlock, kMinResidentBlocks)
    read_head_kernel(AnchorFreeHead<T, S> head, T* predicted, T* background_losses) {
  __shared__ T parts[kParts][kWarp + kWarp / kParts];  // padded against bank conflicts
  const auto [image, point, part] = share_of(head.logits, head.point_count);
  const int64_t row = image * head.point_count + point;
  const bool present = point < head.point_count;
  if (present) {
    const Strided<const S, 1> logits = head.logits[image][point];
    T sum = 0;
#pragma unroll 4
    for (int label = part; label < head.classes; label += kParts) {
      sum += head.class_weight(label) * logistic(T(logits[label])).softplus;
    }
    parts[part][point % kWarp] = sum;
  }
  if (present && part < 4) {
    const Strided<const S, 1> outputs = head.distances[image][point].from(part * head.bins);
    const T distance = decode_side<T>(head.bins, [=](int bin) { return T(outputs[bin]); }).distance;
    predicted[4 * row + part] = edge_at(part, head.points[point][part % 2], distance, head.strides[point]);
  }
  __syncthreads();
  if (!present || part > 0) return;
  T sum = 0;
  for (const auto& sums : parts) sum += sums[point % kWarp];
  background_losses[row] = sum;
}

// A positive's raw outputs, and how they compare with its truth.
template <class T, class S>
struct PositivePoint {
  __device__ PositivePoint(const AnchorFreeHead<T, S>& head, const Truths<T>& truths, int64_t image, int64_t point,
                           int64_t truth)
      : output{head.distances[image][point]},
        label(truths.labels[image][truth]),
        logit(T(head.logits[image][point][label])),
        regression(head, output, load_row<Box, T>(truths.boxes[image], truth), head.points[point][0],
                   head.points[point][1], head.strides[point]) {}

  struct Output {
    Strided<const S, 1> row;
    FASTDET_INLINE T operator()(int column) const { return T(row[column]); }
  } output;
  int64_t label;
  T logit;
  Regression<T> regression;
};

enum TaskAlignedSum { kBox, kClassification, kDistance, kTargets };

template <class T, class S>
__global__ void __launch_bounds__(kBlock) score_points_kernel(AnchorFreeHead<T, S> head, AlignmentPlan<T, S> plan,
                                                              const T* background_losses, T* targets, Sums* all_sums) {
  const int64_t row = global_thread(), image = row / head.point_count;
  Sums sums{};
  if (row < plan.rows()) {
    const T target = targets[row] = plan.target(image, row);
    sums.values[kTargets] = target;
    sums.values[kClassification] = background_losses[row];
    if (plan.matches[row] >= 0) {
      const PositivePoint<T, S> own(head, plan.truths, image, row % head.point_count, plan.matches[row]);
      sums.values[kBox] = target * own.regression.box_loss();
      sums.values[kClassification] -= head.class_weight(own.label) * (target * own.logit);
      sums.values[kDistance] = target * own.regression.distance_loss(own.output);
    }
  }
  sums = block_sum(sums);
  if (threadIdx.x == 0) all_sums[blockIdx.x] = sums;
}

template <class T, class S>
__global__ void task_aligned_total_kernel(TaskAlignedLoss<T, S> problem, const Sums* all_sums, int64_t count) {
  const Sums sums = block_total(all_sums, count);
  if (threadIdx.x != 0) return;
  problem.write_terms(sums.values[kBox], sums.values[kClassification], sums.values[kDistance], sums.values[kTargets]);
}

template <class T, class S>
void solve(Device& device, const TaskAlignedLoss<T, S>& problem) {
  const AnchorFreeHead<T, S>& head = problem.head;
  const int64_t rows = head.batch * head.point_count, blocks = divide_up(rows, kBlock);
  Sums* sums = device.allocate<Sums>(blocks);
  if (rows > 0) {
    T *predicted = device.allocate<T>(4 * rows), *background_losses = device.allocate<T>(rows);
    const AlignmentPlan<T, S> plan(device, problem.alignment(), {predicted, {4 * head.point_count, 4, 1}},
                                   problem.matches);
    device.launch(read_head_kernel<T, S>, head.batch * plan.tiles, kBlock, head, predicted, background_losses);
    assign(device, plan);
    device.launch(score_points_kernel<T, S>, blocks, kBlock, head, plan, background_losses, problem.targets, sums);
  }
  device.launch(task_aligned_total_kernel<T, S>, 1, blocks > kWarp ? kBlock : kWarp, problem, sums, blocks);
}

template <class T, class S>
__global__ void __launch_bounds__(kBlock, kMinResidentBlocks)
    background_gradient_kernel(TaskAlignedLossBackward<T, S> problem) {
  const AnchorFreeHead<T, S>& head = problem.head;
  if (const auto [image, point, part] = share_of(problem.logits_gradient, head.point_count); point < head.point_count) {
    const S* __restrict__ logits = head.logits[image][point].data;
    S* __restrict__ gradient = problem.logits_gradient[image][point].data;
    const T scale = *problem.classification_gradient / *problem.normalizer;
#pragma unroll 4
    for (int label = part; label < head.classes; label += kParts) {
      const T probability = logistic(T(logits[label * head.logits.strides[2]])).sigmoid;
      gradient[label * problem.logits_gradient.strides[2]] = S(probability * (scale * head.class_weight(label)));
    }
  }
  const auto [image, point, part] = share_of(problem.distances_gradient, head.point_count);
  if (point >= head.point_count) return;
  const Strided<S, 1> gradient = problem.distances_gradient[image][point];
  for (int column = part; column < 4 * head.bins; column += kParts) gradient[column] = S(0.0f);
}

template <class T, class S>
__global__ void __launch_bounds__(kBlock) positive_gradient_kernel(TaskAlignedLossBackward<T, S> problem) {
  const AnchorFreeHead<T, S>& head = problem.head;
  const int64_t row = global_thread(), image = row / head.point_count, point = row % head.point_count;
  if (image >= head.batch || !problem.is_positive(image, point)) return;
  const PositivePoint<T, S> own(head, problem.truths, image, point, problem.matches[row]);
  const T target = problem.targets[row], normalizer = *problem.normalizer;
  const T scale = *problem.classification_gradient / normalizer * head.class_weight(own.label);
  problem.logits_gradient[image][point][own.label] = S((logistic(own.logit).sigmoid - target) * scale);
  const Strided<S, 1> gradient = problem.distances_gradient[image][point];
  own.regression.gradient(own.output, *problem.box_gradient / normalizer * target,
                          *problem.distance_gradient / normalizer * target,
                          [=](int column, T value) { gradient[column] = S(value); });
}

template <class T, class S>
void solve(Device& device, const TaskAlignedLossBackward<T, S>& problem) {
  const int64_t batch = problem.head.batch, count = problem.head.point_count;
  device.launch(background_gradient_kernel<T, S>, batch * divide_up(count, kWarp), kBlock, problem);
  device.launch(positive_gradient_kernel<T, S>, divide_up(batch * count, kBlock), kBlock, problem);
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_STORAGE_KERNELS(AssignTaskAligned)
FASTDET_STORAGE_KERNELS(TaskAlignedLoss)
FASTDET_STORAGE_KERNELS(TaskAlignedLossBackward)
