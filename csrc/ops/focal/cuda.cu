// focal_loss and its gradient. Threads take an image's logits in the order in which they lie in memory, several loads
// at a time, and read their anchors' classes from the cache.
#include "core/cuda/collectives.cuh"
#include "ops/focal/problem.h"

namespace fastdet::cuda {
namespace {

constexpr int kLogitsPerThread = 8, kLogitsPerBlock = kBlock * kLogitsPerThread;

// An image's logits as `count` values in runs of `run_length`: its rows, or with channels first its columns.
struct Traversal {
  template <class T, class S>
  explicit Traversal(const FocalInputs<T, S>& inputs)
      : by_column(inputs.logits.strides[1] < inputs.logits.strides[2]),
        count(int(inputs.rows * inputs.classes)),
        run_length(int(larger<int64_t>(by_column ? inputs.rows : inputs.classes, 1))),
        runs_per_step(kBlock / run_length),
        rest_per_step(kBlock % run_length),
        blocks_per_image(int(divide_up(count, kLogitsPerBlock))) {}

  bool by_column;
  int count, run_length, runs_per_step, rest_per_step, blocks_per_image;
};

template <class T>
struct Logit {
  int row, column;  // the row is -1 past the image's end
  T value;
  int64_t wanted;
};

// Calls `use(logit)` for this thread's share. It divides once, and steps from there.
template <class T, class S, class Use>
__device__ inline void for_each_logit(const FocalInputs<T, S>& inputs, const Traversal& order, Use use) {
  const int64_t image = blockIdx.x / order.blocks_per_image;
  const int first = blockIdx.x % order.blocks_per_image * kLogitsPerBlock + threadIdx.x;
  int run = first / order.run_length, place = first % order.run_length;
  Logit<T> logits[kLogitsPerThread];
#pragma unroll
  for (int step = 0; step < kLogitsPerThread; ++step) {
    const int row = order.by_column ? place : run, column = order.by_column ? run : place;
    logits[step] = {-1, 0, 0, 0};
    if (first + step * kBlock < order.count) {
      logits[step] = {row, column, T(inputs.logits[image][row][column]), inputs.wanted[image][row]};
    }
    run += order.runs_per_step;
    place -= order.run_length - order.rest_per_step;
    run += place >= 0;
    place += place < 0 ? order.run_length : 0;
  }
#pragma unroll
  for (const Logit<T>& logit : logits) {
    if (logit.row >= 0) use(logit);
  }
}

// Weighted, for a logit that is not ignored.
template <bool IsSquare, class T>
__device__ inline FocalTerm<T> term_of(const Logit<T>& logit, const FocalSettings<T>& settings) {
  const bool is_positive = logit.wanted == logit.column;
  const T weight = is_positive ? settings.positive_weight : settings.negative_weight;
  const auto [loss, slope] = focal_term<IsSquare>(is_positive ? -logit.value : logit.value, settings.gamma);
  return {loss * weight, slope * (is_positive ? -weight : weight)};
}

// Sums are in double, so that the order, which follows the layout, does not show in a float.
template <bool IsSquare, class T, class S>
__global__ void __launch_bounds__(kBlock)
    focal_loss_kernel(FocalInputs<T, S> inputs, Traversal order, double* block_sums) {
  double sum = 0;
  for_each_logit(inputs, order, [&](const Logit<T>& logit) {
    const T loss = logit.wanted == kIgnoredClass ? T(0) : term_of<IsSquare>(logit, inputs.settings).loss;
    sum += is_bad_class(logit.wanted, inputs.classes) ? T(NAN) : loss;
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) block_sums[blockIdx.x] = sum;
}

template <class T, class S>
__global__ void __launch_bounds__(kBlock)
    focal_total_kernel(FocalLoss<T, S> problem, const double* block_sums, int count) {
  double sum = 0;
  for (int block = threadIdx.x; block < count; block += kBlock) sum += block_sums[int64_t(blockIdx.x) * count + block];
  // Without classes there is no logit to meet a bad one at.
  for (int row = threadIdx.x; problem.inputs.classes == 0 && row < problem.inputs.rows; row += kBlock) {
    if (is_bad_class(problem.inputs.wanted[blockIdx.x][row], 0)) sum = NAN;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) problem.sums[blockIdx.x] = T(sum);
}

template <class T, class S>
void solve(Device& device, const FocalLoss<T, S>& problem) {
  const FocalInputs<T, S>& inputs = problem.inputs;
  const Traversal order(inputs);
  const int64_t blocks = inputs.batch * order.blocks_per_image;
  double* block_sums = device.allocate<double>(blocks);
  device.launch(inputs.settings.gamma == 2 ? focal_loss_kernel<true, T, S> : focal_loss_kernel<false, T, S>, blocks,
                kBlock, inputs, order, block_sums);
  device.launch(focal_total_kernel<T, S>, inputs.batch, kBlock, problem, block_sums, order.blocks_per_image);
}

template <bool IsSquare, class T, class S>
__global__ void __launch_bounds__(kBlock) focal_backward_kernel(FocalLossBackward<T, S> problem, Traversal order) {
  const FocalInputs<T, S>& inputs = problem.inputs;
  const int64_t image = blockIdx.x / order.blocks_per_image;
  const T upstream = problem.sum_gradients[image];
  for_each_logit(inputs, order, [&](const Logit<T>& logit) {
    const T slope = logit.wanted == kIgnoredClass ? T(0) : term_of<IsSquare>(logit, inputs.settings).slope * upstream;
    problem.gradient[image][logit.row][logit.column] = S(is_bad_class(logit.wanted, inputs.classes) ? T(NAN) : slope);
  });
}

template <class T, class S>
void solve(Device& device, const FocalLossBackward<T, S>& problem) {
  const Traversal order(problem.inputs);
  const bool is_square = problem.inputs.settings.gamma == 2;
  device.launch(is_square ? focal_backward_kernel<true, T, S> : focal_backward_kernel<false, T, S>,
                problem.inputs.batch * order.blocks_per_image, kBlock, problem, order);
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_STORAGE_KERNELS(FocalLoss)
FASTDET_STORAGE_KERNELS(FocalLossBackward)
