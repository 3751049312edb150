// Pairwise IoU, bound by writing the result. A thread holds four column boxes in registers and walks down a tile of
// row boxes in shared memory, so each pair costs a dozen instructions and no load.
#pragma once

#include "geometry.cuh"

namespace fastdet::cuda {

constexpr int kIouColumnsPerThread = 4;
constexpr int kIouTileRows = 512;      // at most
constexpr int kIouRowsPerThread = 16;  // at most; enough to amortise loading the columns

struct IouTiling {
  int threads_across, rows;
  int row_tiles, column_tiles;
};

// With kPacked a thread's columns are neighbours and are stored as one vector; otherwise neighbouring threads are.
template <class T, bool kPacked>
__global__ void __launch_bounds__(kBlock) iou_kernel(BoxIou<T> problem, IouTiling tiling) {
  __shared__ Aligned<Box<T>> row_boxes[kIouTileRows];
  __shared__ T row_areas[kIouTileRows];
  const int strip = blockIdx.x / tiling.column_tiles, image = strip / tiling.row_tiles;
  const int64_t first_row = int64_t(strip % tiling.row_tiles) * tiling.rows;
  const int rows = int(smaller<int64_t>(tiling.rows, problem.rows - first_row)), columns = int(problem.columns);
  for (int row = threadIdx.x; row < rows; row += kBlock) {
    const Box<T> box = load(problem.boxes1 + image * problem.rows + first_row + row);
    row_boxes[row] = {box};
    row_areas[row] = area(box);
  }

  const int across = threadIdx.x % tiling.threads_across, down = threadIdx.x / tiling.threads_across;
  const int row_step = kBlock / tiling.threads_across, column_step = kPacked ? 1 : tiling.threads_across;
  const int first_column = blockIdx.x % tiling.column_tiles * tiling.threads_across * kIouColumnsPerThread +
                           (kPacked ? across * kIouColumnsPerThread : across);
  Box<T> boxes[kIouColumnsPerThread];
  T areas[kIouColumnsPerThread];
#pragma unroll
  for (int slot = 0; slot < kIouColumnsPerThread; ++slot) {
    boxes[slot] =
        load(problem.boxes2 + image * problem.columns + smaller(first_column + slot * column_step, columns - 1));
    areas[slot] = area(boxes[slot]);
  }
  __syncthreads();
  if (down >= row_step || first_column >= columns) return;

  T* output = problem.iou + (image * problem.rows + first_row + down) * columns + first_column;
  for (int row = down; row < rows; row += row_step, output += int64_t(row_step) * columns) {
    const Box<T> box = load(&row_boxes[row].value);
    const T box_area = row_areas[row];
    struct {
      T of[kIouColumnsPerThread];
    } results;
#pragma unroll
    for (int slot = 0; slot < kIouColumnsPerThread; ++slot) {
      results.of[slot] = sparse_iou(box, box_area, boxes[slot], areas[slot]);
      if (!kPacked && first_column + slot * column_step < columns) output[slot * column_step] = results.of[slot];
    }
    if (kPacked) store(reinterpret_cast<decltype(results)*>(output), results);
  }
}

template <class T>
void solve(Device& device, const BoxIou<T>& problem) {
  const int across = int(smaller<int64_t>(divide_up(problem.columns, kIouColumnsPerThread), kWarp));
  // Small problems take shorter tiles, to reach every multiprocessor.
  const int64_t pairs = problem.batch * problem.rows * problem.columns;
  const int64_t steps = divide_up(pairs, kIouColumnsPerThread * device.resident_threads());
  const int rows = smaller(int(smaller<int64_t>(steps, kIouRowsPerThread)) * (kBlock / across), kIouTileRows);
  const IouTiling tiling{across, rows, int(divide_up(problem.rows, rows)),
                         int(divide_up(problem.columns, across * kIouColumnsPerThread))};
  device.launch(problem.columns % kIouColumnsPerThread == 0 ? iou_kernel<T, true> : iou_kernel<T, false>,
                problem.batch * tiling.row_tiles * tiling.column_tiles, kBlock, problem, tiling);
}

}  // namespace fastdet::cuda
