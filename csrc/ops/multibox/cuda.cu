// SSD's loss in three launches and its gradient in one.
//
// The first reads the logits once for each prior's background loss, while other blocks of the same launch match priors
// by threshold. The second gives each image a block, which finishes the matching, mines, and sums the few priors that
// count. The third adds up the images. The gradient is a fill with zeros that reads logits only for those few priors.
#include "core/cuda/softmax.cuh"
#include "ops/matching/cuda.cuh"
#include "ops/mining/cuda.cuh"
#include "ops/multibox/problem.h"

namespace fastdet::cuda {
namespace {

// Kept apart, so that large logits cancel exactly in a cross-entropy.
template <class T>
struct LogSumExp {
  T peak, log_sum;

  __device__ T cross_entropy(T logit) const { return (peak - logit) + log_sum; }
};

template <class T>
struct MultiboxScratch {
  T* background_loss;          // [batch, priors]
  LogSumExp<T>* log_sum_exps;  // [batch, priors]
  Sums* image_sums;            // [batch]
};

enum MultiboxSum { kLocalization, kConfidence, kPositives, kBadLabels };

// What a positive prior got wrong, and the column of the logits that it should favour.
template <class T>
struct Positive {
  Centred<T> error;
  int column;
};

template <class T, class S>
__device__ inline Positive<T> read_positive(const SsdOutputs<T, S>& outputs, const Truths<T>& truths, int64_t image,
                                            int prior, int role) {
  const int64_t label = truths.labels[image][role];
  const Centred<T> wanted = encode(load_row<Box, T>(truths.boxes[image], role),
                                   load_row<Centred, T>(outputs.priors, prior), outputs.variances);
  const Centred<T> got = load_row<Centred, T>(outputs.offsets[image], prior);
  return {{got.x - wanted.x, got.y - wanted.y, got.w - wanted.w, got.h - wanted.h},
          is_bad_label(label, outputs.columns - 1) ? 0 : int(label) + 1};
}

template <class T, class S>
__global__ void __launch_bounds__(kBlock, kMinResidentBlocks)
    multibox_prior_kernel(SsdOutputs<T, S> outputs, MatchPlan<T> plan, MultiboxScratch<T> scratch, int32_t* roles,
                          int lanes) {
  if (blockIdx.x < plan.blocks()) return match_by_threshold(plan, roles);
  const int64_t row = (global_thread() - plan.blocks() * kBlock) >> (__ffs(lanes) - 1);
  const bool present = row < outputs.batch * outputs.prior_count;
  const Strided<const S, 1> logits = flat_row(outputs.logits, outputs.prior_count, present ? row : 0);
  const Softmax<T> softmax = row_softmax<T>(logits, present ? int(outputs.columns) : 0, lanes);
  if (!present || (lane() & (lanes - 1))) return;
  const LogSumExp<T> total{softmax.peak, logarithm(softmax.sum)};
  store(scratch.log_sum_exps + row, total);
  scratch.background_loss[row] = total.cross_entropy(T(logits[0]));
}

template <class T, class S>
__global__ void __launch_bounds__(kImageBlock)
    multibox_image_kernel(SsdOutputs<T, S> outputs, MatchPlan<T> plan, MultiboxScratch<T> scratch, int32_t* all_roles,
                          double ratio) {
  give_each_truth_a_prior(plan, all_roles);
  __syncthreads();

  const int count = int(outputs.prior_count);
  const int64_t image = blockIdx.x, first = image * count;
  const T* background_loss = scratch.background_loss + first;
  int32_t* roles = all_roles + first;
  const auto rank_at = [=](int prior) {
    const Rank<T> rank = rank_of(background_loss[prior], prior);
    return roles[prior] >= 0 ? 0 : rank;
  };
  Sums sums{};
  mine<T>(count, rank_at, ratio, [&](int prior, bool mined) {
    if (mined) roles[prior] = kMinedNegative, sums.values[kConfidence] += background_loss[prior];
  });
  for (int prior = threadIdx.x; prior < count; prior += kImageBlock) {
    if (roles[prior] < 0) continue;
    const auto [error, column] = read_positive(outputs, plan.truths, image, prior, roles[prior]);
    const T logit = T(outputs.logits[image][prior][column]);
    sums.values[kLocalization] += (smooth_l1(error.x) + smooth_l1(error.y)) + (smooth_l1(error.w) + smooth_l1(error.h));
    sums.values[kConfidence] += load(scratch.log_sum_exps + first + prior).cross_entropy(logit);
    sums.values[kPositives] += 1;
  }
  for (int truth = threadIdx.x; truth < plan.truths.count; truth += kImageBlock) {
    sums.values[kBadLabels] += is_bad_label(plan.truths.labels[image][truth], outputs.columns - 1);
  }
  sums = block_sum(sums);
  if (threadIdx.x == 0) scratch.image_sums[image] = sums;
}

template <class T>
__global__ void multibox_total_kernel(const Sums* image_sums, int64_t batch, T* localization, T* confidence,
                                      T* normalizer) {
  const Sums sums = block_total(image_sums, batch);
  if (threadIdx.x != 0) return;
  const double divisor = sums.values[kBadLabels] > 0 ? NAN : larger(sums.values[kPositives], 1.0);
  *localization = T(sums.values[kLocalization] / divisor);
  *confidence = T(sums.values[kConfidence] / divisor);
  *normalizer = T(divisor);
}

template <class T, class S>
void solve(Device& device, const MultiboxLoss<T, S>& problem) {
  const SsdOutputs<T, S>& outputs = problem.outputs;
  const int64_t rows = outputs.batch * outputs.prior_count;
  const int lanes = lanes_per_row(outputs.columns);
  const MatchPlan<T> plan(device, problem.matching);
  const MultiboxScratch<T> scratch{device.allocate<T>(rows), device.allocate<LogSumExp<T>>(rows),
                                   device.allocate<Sums>(outputs.batch)};
  device.launch(multibox_prior_kernel<T, S>, plan.blocks() + divide_up(rows * lanes, kBlock), kBlock, outputs, plan,
                scratch, problem.roles, lanes);
  device.launch(multibox_image_kernel<T, S>, outputs.batch, kImageBlock, outputs, plan, scratch, problem.roles,
                problem.ratio);
  device.launch(multibox_total_kernel<T>, 1, kWarp, scratch.image_sums, outputs.batch, problem.localization,
                problem.confidence, problem.normalizer);
}

// Zeroes `count` values at an aligned address with the whole warp.
template <class S>
__device__ inline void warp_fill_zeros(S* values, int64_t count) {
  constexpr int kPerVector = kVectorBytes / sizeof(S);
  const int64_t vectors = count / kPerVector;
  for (int64_t index = lane(); index < vectors; index += kWarp)
    store(reinterpret_cast<Box<float>*>(values) + index, {});
  if (vectors * kPerVector + lane() < count) values[vectors * kPerVector + lane()] = S(0.0f);
}

template <class S>
__device__ inline bool is_contiguous(const Strided<S, 3>& gradient) {
  return gradient.strides[2] == 1;
}

// Zeroes up to a warp's worth of rows with the whole warp. Their number is `room`, a power of two, or cut by `end`.
template <class S>
__device__ inline void zero_rows(const Strided<S, 3>& gradient, int64_t prior_count, int columns, int64_t first,
                                 int64_t end, int room) {
  if (is_contiguous(gradient)) return warp_fill_zeros(gradient.data + first * columns, (end - first) * columns);
  const int64_t row = first + lane() % room;
  if (row >= end) return;
  const Strided<S, 1> values = flat_row(gradient, prior_count, row);
  for (int column = lane() / room; column < columns; column += kWarp / room) values[column] = S(0.0f);
}

// Long rows go fewer to a warp, since positives lie close together and a warp works through them in turn. Eight still
// keep every warp's first row aligned.
FASTDET_INLINE int gradient_rows_per_warp(int lanes) { return lanes > 8 ? 8 : kWarp; }

// A warp takes its rows first one to a lane, then a group of lanes for each row that has a gradient.
template <class T, class S>
__global__ void __launch_bounds__(kBlock) multibox_backward_kernel(MultiboxLossBackward<T, S> problem, int lanes) {
  const SsdOutputs<T, S>& outputs = problem.outputs;
  const int64_t first = global_thread() / kWarp * gradient_rows_per_warp(lanes), row = first + lane();
  const int64_t end = smaller(first + gradient_rows_per_warp(lanes), outputs.batch * outputs.prior_count);
  if (first >= end) return;
  const int columns = int(outputs.columns), role = row < end ? problem.roles[row] : kUnused;
  const T offsets_scale = *problem.localization_gradient / *problem.normalizer;
  const T logits_scale = *problem.confidence_gradient / *problem.normalizer;
  zero_rows(problem.logits_gradient, outputs.prior_count, columns, first, end, gradient_rows_per_warp(lanes));

  int own_target = role == kMinedNegative ? 0 : -1;
  Centred<S> slopes{};
  if (role >= 0 && role < problem.truths.count) {
    const auto [error, column] =
        read_positive(outputs, problem.truths, row / outputs.prior_count, int(row % outputs.prior_count), role);
    const auto slope = [=](T value) { return S(smooth_l1_slope(value) * offsets_scale); };
    slopes = {slope(error.x), slope(error.y), slope(error.w), slope(error.h)};
    own_target = column;
  }
  if (row < end && is_contiguous(problem.offsets_gradient)) {
    store(reinterpret_cast<Centred<S>*>(problem.offsets_gradient.data) + row, slopes);
  } else if (row < end) {
    const Strided<S, 1> values = flat_row(problem.offsets_gradient, outputs.prior_count, row);
    values[0] = slopes.x, values[1] = slopes.y, values[2] = slopes.w, values[3] = slopes.h;
  }
  __syncwarp();

  for (unsigned waiting = vote(own_target >= 0); waiting;) {
    int source = -1;
    for (int group_start = 0; group_start < kWarp && waiting; group_start += lanes, waiting &= waiting - 1) {
      if (group_start == (lane() & -lanes)) source = __ffs(waiting) - 1;
    }
    const int target = from_lane(own_target, larger(source, 0)), width = source < 0 ? 0 : columns;
    const Strided<const S, 1> logits = flat_row(outputs.logits, outputs.prior_count, first + larger(source, 0));
    const Strided<S, 1> gradient = flat_row(problem.logits_gradient, outputs.prior_count, first + larger(source, 0));
    const Softmax<T> softmax = row_softmax<T>(logits, width, lanes);
    for (int base = 0; base < width; base += kColumnsPerLane * lanes) {
      const HeldLogits<T> held(logits, width, lanes, base);
#pragma unroll
      for (int slot = 0; slot < kColumnsPerLane && held.column(slot) < width; ++slot) {
        const T error = softmax.probability(held.values[slot]) - T(held.column(slot) == target);
        gradient[held.column(slot)] = S(error * logits_scale);
      }
    }
  }
}

template <class T, class S>
void solve(Device& device, const MultiboxLossBackward<T, S>& problem) {
  const SsdOutputs<T, S>& outputs = problem.outputs;
  const int lanes = lanes_per_row(outputs.columns);
  const int64_t warps = divide_up(outputs.batch * outputs.prior_count, gradient_rows_per_warp(lanes));
  device.launch(multibox_backward_kernel<T, S>, divide_up(warps * kWarp, kBlock), kBlock, problem, lanes);
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_STORAGE_KERNELS(MultiboxLoss)
FASTDET_STORAGE_KERNELS(MultiboxLossBackward)
