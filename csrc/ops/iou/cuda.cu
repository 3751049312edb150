// The matrix, bound by writing it. A thread holds four column boxes in registers and walks down a tile of
// row boxes in shared memory. Its rows are a multiple of eight apart, so they all start at the same offset within a
// memory sector, and shifting its columns by that offset aligns its stores whatever the number of columns.
#include "core/cuda/geometry.cuh"
#include "ops/iou/problem.h"

namespace fastdet::cuda {
namespace {

constexpr int kIouColumnsPerThread = 4;
constexpr int kIouTileRows = 1024;     // at most
constexpr int kIouRowsPerThread = 16;  // at most; enough to amortise loading the columns

constexpr int kSectorValues = 8;

struct IouTiling {
  int alignment;  // in values, of each row's first store
  int threads_across, threads_down, rows;
  int row_tiles, column_tiles;
};

template <IouKind Kind, class T>
__global__ void __launch_bounds__(kBlock) iou_kernel(BoxIou<T> problem, IouTiling tiling) {
  __shared__ Aligned<Box<T>> row_boxes[kIouTileRows];
  __shared__ T row_summaries[kIouTileRows];
  const int strip = blockIdx.x / tiling.column_tiles, image = strip / tiling.row_tiles;
  const int64_t first_row = int64_t(strip % tiling.row_tiles) * tiling.rows;
  const int rows = int(smaller<int64_t>(tiling.rows, problem.rows - first_row)), columns = int(problem.columns);
  for (int row = threadIdx.x; row < rows; row += kBlock) {
    const Box<T> box = load_row<Box, T>(problem.boxes1[image], first_row + row);
    row_boxes[row] = {box};
    row_summaries[row] = summarize<Kind>(box);
  }

  const int across = blockIdx.x % tiling.column_tiles * tiling.threads_across + threadIdx.x % tiling.threads_across;
  const int down = threadIdx.x / tiling.threads_across;
  const int64_t row_start = (image * problem.rows + first_row + down) * columns;
  const int first_column = across * kIouColumnsPerThread - int(row_start & (tiling.alignment - 1));
  Box<T> boxes[kIouColumnsPerThread];
  T summaries[kIouColumnsPerThread];
#pragma unroll
  for (int slot = 0; slot < kIouColumnsPerThread; ++slot) {
    boxes[slot] = load_row<Box, T>(problem.boxes2[image], larger(smaller(first_column + slot, columns - 1), 0));
    summaries[slot] = summarize<Kind>(boxes[slot]);
  }
  __syncthreads();
  if (down >= tiling.threads_down || first_column >= columns) return;

  const bool is_inside = first_column >= 0 && first_column + kIouColumnsPerThread <= columns;
  T* output = problem.iou + row_start + first_column;
  for (int row = down; row < rows; row += tiling.threads_down, output += int64_t(tiling.threads_down) * columns) {
    const Box<T> box = load(&row_boxes[row].value);
    const T summary = row_summaries[row];
    struct {
      T of[kIouColumnsPerThread];
    } results;
#pragma unroll
    for (int slot = 0; slot < kIouColumnsPerThread; ++slot) {
      results.of[slot] = matrix_entry<Kind>(box, summary, boxes[slot], summaries[slot], problem.epsilons);
    }
    if (is_inside) {
      store(reinterpret_cast<decltype(results)*>(output), results);
      continue;
    }
#pragma unroll
    for (int slot = 0; slot < kIouColumnsPerThread; ++slot) {
      if (first_column + slot >= 0 && first_column + slot < columns) output[slot] = results.of[slot];
    }
  }
}

template <class T>
void solve(Device& device, const BoxIou<T>& problem) {
  // Short rows lie side by side in one warp's stores, so they need only a vector's alignment.
  const int alignment = problem.columns >= kWarp * kIouColumnsPerThread ? kSectorValues : kIouColumnsPerThread;
  const int64_t width = problem.columns + (problem.columns % alignment ? alignment - 1 : 0);
  const int64_t vectors = divide_up(width, kIouColumnsPerThread), column_tiles = divide_up(vectors, kWarp);
  const int across = int(smaller<int64_t>(vectors, kWarp)), down = kBlock / across / kSectorValues * kSectorValues;
  // Small problems take shorter tiles, to reach every multiprocessor.
  const int64_t steps = divide_up(problem.batch * problem.rows * vectors, device.resident_threads());
  const int rows = smaller(int(smaller<int64_t>(steps, kIouRowsPerThread)) * down, kIouTileRows);
  const int64_t row_tiles = divide_up(problem.rows, rows);
  with_iou_kind(problem.kind, [&]<IouKind Kind>() {
    device.launch(iou_kernel<Kind, T>, problem.batch * row_tiles * column_tiles, kBlock, problem,
                  {alignment, across, down, rows, int(row_tiles), int(column_tiles)});
  });
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_COMPUTE_KERNELS(BoxIou)
