// YOLOv1's targets, loss and gradient. The grids are small, so what counts is one pass and few launches.
#pragma once

#include "geometry.cuh"
#include "yolo_math.h"

namespace fastdet::cuda {

constexpr int kYoloTile = 64;  // cells per block: small, to spread a typical batch over many multiprocessors

FASTDET_INLINE int64_t depth_of(const YoloGrid& grid) { return grid.classes + kYoloBoxSlots * grid.boxes; }
FASTDET_INLINE int64_t cells_of(const YoloGrid& grid) { return grid.batch * grid.size * grid.size; }

// A block finds the first truth in each cell of its tile, then writes the tile.
template <class T>
__global__ void __launch_bounds__(kBlock) yolo_targets_kernel(YoloTargets<T> problem, int tiles) {
  __shared__ int owners[kYoloTile];
  const YoloGrid& grid = problem.grid;
  const int count = int(problem.truths.count);
  const int64_t image = blockIdx.x / tiles, first = int64_t(blockIdx.x % tiles) * kYoloTile;
  const int64_t cells = smaller<int64_t>(kYoloTile, grid.size * grid.size - first), depth = depth_of(grid);
  const int64_t* labels = problem.truths.labels + image * count;
  const auto truth_at = [&](int truth) {
    return yolo_truth(load(problem.truths.boxes + image * count + truth), labels[truth], grid.size);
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

  T* targets = problem.targets + (image * grid.size * grid.size + first) * depth;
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
  const int64_t tiles = divide_up(problem.grid.size * problem.grid.size, kYoloTile);
  device.launch(yolo_targets_kernel<T>, problem.grid.batch * tiles, kBlock, problem, int(tiles));
}

enum YoloTerm { kYoloLocalization, kYoloObject, kYoloNoObject, kYoloClassification };

// Calls `use(term, slot, error)` for every slot of a cell that the loss counts.
template <class T, class Use>
__device__ inline void for_each_error(const YoloComparison<T>& comparison, int64_t cell, Use use) {
  const YoloGrid& grid = comparison.grid;
  const T* predicted = comparison.predictions + cell * depth_of(grid);
  const T* target = comparison.targets + cell * depth_of(grid);
  int64_t responsible = -1;
  if (target[grid.classes] != 0) {
    const auto box = responsible_box(predicted + grid.classes, target + grid.classes, grid.boxes, T(grid.size));
    const int64_t slot = grid.classes + box.index * kYoloBoxSlots;
    responsible = box.index;
    use(kYoloObject, slot, predicted[slot] - box.iou);
    use(kYoloLocalization, slot + 1, box.error.x);
    use(kYoloLocalization, slot + 2, box.error.y);
    use(kYoloLocalization, slot + 3, box.error.w);
    use(kYoloLocalization, slot + 4, box.error.h);
    for (int64_t label = 0; label < grid.classes; ++label) {
      use(kYoloClassification, label, predicted[label] - target[label]);
    }
  }
  for (int64_t box = 0, slot = grid.classes; box < grid.boxes; ++box, slot += kYoloBoxSlots) {
    if (box != responsible) use(kYoloNoObject, slot, predicted[slot]);
  }
}

template <class T>
__device__ inline T scale_of(const YoloComparison<T>& comparison, YoloTerm term) {
  const T weight = term == kYoloLocalization ? comparison.coord_weight
                   : term == kYoloNoObject   ? comparison.noobj_weight
                                             : T(1);
  return weight / T(larger<int64_t>(comparison.grid.batch, 1));
}

template <class Pointer>
__device__ inline Pointer term_at(const YoloTerms<Pointer>& terms, YoloTerm term) {
  return term == kYoloLocalization ? terms.localization
         : term == kYoloObject     ? terms.object
         : term == kYoloNoObject   ? terms.no_object
                                   : terms.classification;
}

template <class T>
__global__ void __launch_bounds__(kYoloTile) yolo_loss_kernel(YoloComparison<T> comparison, Sums* tile_sums) {
  Sums sums{};
  if (global_thread() < cells_of(comparison.grid)) {
    for_each_error(comparison, global_thread(),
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
  for (int term = 0; term <= kYoloClassification; ++term) {
    *term_at(problem.terms, YoloTerm(term)) = T(sums.values[term] * scale_of(problem.comparison, YoloTerm(term)));
  }
}

template <class T>
void solve(Device& device, const YoloLoss<T>& problem) {
  const int64_t tiles = divide_up(cells_of(problem.comparison.grid), kYoloTile);
  Sums* tile_sums = device.allocate<Sums>(tiles);
  device.launch(yolo_loss_kernel<T>, tiles, kYoloTile, problem.comparison, tile_sums);
  device.launch(yolo_total_kernel<T>, 1, kBlock, problem, tile_sums, tiles);
}

template <class T>
__global__ void __launch_bounds__(kYoloTile) yolo_backward_kernel(YoloLossBackward<T> problem) {
  const YoloGrid& grid = problem.comparison.grid;
  const int64_t depth = depth_of(grid), cell = global_thread(), first = cell - threadIdx.x;
  const int64_t end = smaller(first + kYoloTile, cells_of(grid));
  T slopes[kYoloClassification + 1];
#pragma unroll
  for (int term = 0; term <= kYoloClassification; ++term) {
    slopes[term] =
        *term_at(problem.term_gradients, YoloTerm(term)) * (2 * scale_of(problem.comparison, YoloTerm(term)));
  }
  for (int64_t index = first * depth + threadIdx.x; index < end * depth; index += kYoloTile)
    problem.gradient[index] = 0;
  __syncthreads();
  if (cell >= end) return;
  for_each_error(problem.comparison, cell, [&](YoloTerm term, int64_t slot, T error) {
    problem.gradient[cell * depth + slot] = error * slopes[term];
  });
}

template <class T>
void solve(Device& device, const YoloLossBackward<T>& problem) {
  device.launch(yolo_backward_kernel<T>, divide_up(cells_of(problem.comparison.grid), kYoloTile), kYoloTile, problem);
}

}  // namespace fastdet::cuda
