// YOLOv1's targets, loss, gradient and detection. The grids are small, so what counts is one pass and few launches.
#include "ops/detection/cuda.cuh"
#include "ops/yolo/cell_math.h"

namespace fastdet::cuda {
namespace {

constexpr int kYoloTile = 64;  // cells per block: small, to spread a typical batch over many multiprocessors

// A block finds the first truth in each cell of its tile, then writes the tile.
template <class T>
__global__ void __launch_bounds__(kBlock) yolo_targets_kernel(YoloTargets<T> problem, int tiles) {
  __shared__ int owners[kYoloTile];
  const YoloGrid& grid = problem.grid;
  const int count = int(problem.truths.count);
  const int64_t image = blockIdx.x / tiles, first = int64_t(blockIdx.x % tiles) * kYoloTile;
  const int64_t cells = smaller<int64_t>(kYoloTile, grid.cells() - first), depth = grid.depth();
  const Strided<const int64_t, 1> labels = problem.truths.labels[image];
  const auto truth_at = [&](int truth) {
    return yolo_truth(load_row<Box, T>(problem.truths.boxes[image], truth), labels[truth], grid.size);
  };
  if (threadIdx.x < kYoloTile) owners[threadIdx.x] = count;
  __syncthreads();
  bool bad = false;
  for (int truth = threadIdx.x; truth < count; truth += kBlock) {
    bad |= is_bad_label(labels[truth], grid.classes);
    const int64_t cell = truth_at(truth).cell - first;
    if (cell >= 0 && cell < cells) atomicMin(&owners[cell], truth);
  }
  bad = __syncthreads_or(bad);

  T* targets = problem.targets + (image * grid.cells() + first) * depth;
  for (int64_t index = threadIdx.x; index < cells * depth; index += kBlock) {
    const int owner = owners[index / depth];
    const int64_t slot = index % depth;
    T value = 0;
    if (owner < count && slot < grid.classes) {
      value = T(slot == labels[owner]);
    } else if (owner < count) {
      const Centred<T> box = truth_at(owner).slots;
      const int field = int(slot - grid.classes) % kYoloBoxSlots;
      value = field == 0 ? T(1) : field == 1 ? box.x : field == 2 ? box.y : field == 3 ? box.w : box.h;
    }
    targets[index] = bad ? T(NAN) : value;
  }
}

template <class T>
void solve(Device& device, const YoloTargets<T>& problem) {
  const int64_t tiles = divide_up(problem.grid.cells(), kYoloTile);
  device.launch(yolo_targets_kernel<T>, problem.grid.batch * tiles, kBlock, problem, int(tiles));
}

// For a cell that is counted through all the images.
template <class T, class Visit>
__device__ inline void for_each_error_in(const YoloComparison<T>& comparison, int64_t cell, Visit visit) {
  const YoloGrid& grid = comparison.grid;
  for_each_error(grid, flat_row(comparison.predictions, grid.cells(), cell),
                 flat_row(comparison.targets, grid.cells(), cell), visit);
}

template <class T>
__global__ void __launch_bounds__(kYoloTile) yolo_loss_kernel(YoloComparison<T> comparison, Sums* tile_sums) {
  Sums sums{};
  if (global_thread() < comparison.grid.batch * comparison.grid.cells()) {
    for_each_error_in(comparison, global_thread(),
                      [&](YoloTerm term, int64_t, T error) { sums.values[term] += error * error; });
  }
  sums = block_sum(sums);
  if (threadIdx.x == 0) tile_sums[blockIdx.x] = sums;
}

template <class T>
__global__ void yolo_total_kernel(YoloLoss<T> problem, const Sums* tile_sums, int64_t tiles) {
  const Sums sums = block_total(tile_sums, tiles);
  if (threadIdx.x != 0) return;
#pragma unroll
  for (int term = 0; term < kYoloTerms; ++term) {
    *problem.terms[term] = T(sums.values[term] * scale_of<T>(problem.comparison, term));
  }
}

template <class T>
void solve(Device& device, const YoloLoss<T>& problem) {
  const int64_t tiles = divide_up(problem.comparison.grid.batch * problem.comparison.grid.cells(), kYoloTile);
  Sums* tile_sums = device.allocate<Sums>(tiles);
  device.launch(yolo_loss_kernel<T>, tiles, kYoloTile, problem.comparison, tile_sums);
  device.launch(yolo_total_kernel<T>, 1, kBlock, problem, tile_sums, tiles);
}

template <class T>
__global__ void __launch_bounds__(kYoloTile) yolo_backward_kernel(YoloLossBackward<T> problem) {
  const YoloGrid& grid = problem.comparison.grid;
  const int64_t depth = grid.depth(), cell = global_thread(), first = cell - threadIdx.x;
  const int64_t end = smaller(first + kYoloTile, grid.batch * grid.cells());
  T slopes[kYoloTerms];
#pragma unroll
  for (int term = 0; term < kYoloTerms; ++term) {
    slopes[term] = *problem.term_gradients[term] * (2 * scale_of<T>(problem.comparison, term));
  }
  // Either way, neighbouring threads write neighbouring values.
  const bool is_contiguous = problem.gradient.strides[2] == 1;
  for (int64_t index = first * depth + threadIdx.x; is_contiguous && index < end * depth; index += kYoloTile) {
    problem.gradient.data[index] = 0;
  }
  __syncthreads();
  if (cell >= end) return;
  const Strided<T, 1> gradient = flat_row(problem.gradient, grid.cells(), cell);
  for (int64_t slot = 0; !is_contiguous && slot < depth; ++slot) gradient[slot] = 0;
  for_each_error_in(problem.comparison, cell,
                    [&](YoloTerm term, int64_t slot, T error) { gradient[slot] = error * slopes[term]; });
}

template <class T>
void solve(Device& device, const YoloLossBackward<T>& problem) {
  device.launch(yolo_backward_kernel<T>,
                divide_up(problem.comparison.grid.batch * problem.comparison.grid.cells(), kYoloTile), kYoloTile,
                problem);
}

template <class T>
struct YoloPredictions {
  Strided<const T, 3> predictions;
  int size, classes, boxes;

  __device__ Strided<const T, 1> slots_of(int64_t image, int row) const {
    return predictions[image][row / boxes].from(classes + row % boxes * kYoloBoxSlots);
  }

  __device__ IndexedScore<T> score(int64_t image, int index) const {
    const int row = index / classes;
    return {yolo_score(slots_of(image, row)[0], predictions[image][row / boxes][index % classes]), index};
  }

  __device__ Box<T> box(int64_t image, int row, int) const {
    return yolo_box(yolo_slots(slots_of(image, row)), T(row / boxes % size), T(row / boxes / size), T(size));
  }
};

template <class T>
void solve(Device& device, const YoloDetect<T>& problem) {
  const YoloGrid& grid = problem.grid;
  const YoloPredictions<T> source{problem.predictions, int(grid.size), int(grid.classes), int(grid.boxes)};
  detect_from_scores(device, source, source, grid.batch, grid.cells() * grid.boxes, grid.classes, problem.detections);
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_COMPUTE_KERNELS(YoloTargets)
FASTDET_COMPUTE_KERNELS(YoloLoss)
FASTDET_COMPUTE_KERNELS(YoloLossBackward)
FASTDET_COMPUTE_KERNELS(YoloDetect)
