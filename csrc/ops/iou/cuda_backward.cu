// Both gradients in one pass over the upstream gradient, with a block for each piece. A thread holds four column boxes
// and their sums in registers, and each warp takes every eighth row. So a row is summed by shuffles, and a column
// through shared memory, once for the whole height of the piece.
#include "core/cuda/geometry.cuh"
#include "ops/iou/problem.h"

namespace fastdet::cuda {
namespace {

constexpr int kColumnsPerThread = 4;
constexpr int kTileColumns = kWarp * kColumnsPerThread;
constexpr int kWarps = kBlock / kWarp;
constexpr int kLeastPieceRows = 4 * kWarps;

// The shares are [batch, pieces.across, rows] and [batch, pieces.down, columns].
template <IouKind Kind, class T>
__global__ void __launch_bounds__(kBlock)
    shares_kernel(BoxIouBackward<T> problem, Pieces pieces, Box<T>* row_shares, Box<T>* column_shares) {
  __shared__ Aligned<Box<T>> warp_shares[kWarps][kTileColumns];
  const int band = blockIdx.x / int(pieces.across), strip = blockIdx.x % int(pieces.across);
  const int image = band / int(pieces.down), top = band % int(pieces.down) * int(pieces.height);
  const int bottom = int(smaller(top + pieces.height, problem.rows));
  const int first = strip * int(pieces.width), right = int(smaller(first + pieces.width, problem.columns));
  Box<T>* own_rows = row_shares + (image * pieces.across + strip) * problem.rows;

  for (int left = first; left < right; left += kTileColumns) {
    MeasuredBox<T> others[kColumnsPerThread];
    BoxPartials<T> by_others[kColumnsPerThread] = {};
#pragma unroll
    for (int slot = 0; slot < kColumnsPerThread; ++slot) {
      const int column = smaller(left + slot * kWarp + lane(), right - 1);
      others[slot] = measure_for_gradient<Kind>(load_row<Box, T>(problem.boxes2[image], column));
    }
    for (int row = top + warp(); row < bottom; row += kWarps) {
      T weights[kColumnsPerThread];  // all loaded before any is waited for
#pragma unroll
      for (int slot = 0; slot < kColumnsPerThread; ++slot) {
        weights[slot] = problem.upstream[image][row][smaller(left + slot * kWarp + lane(), right - 1)];
      }
      const MeasuredBox<T> box = measure_for_gradient<Kind>(load_row<Box, T>(problem.boxes1[image], row));
      BoxPartials<T> by_box = {};
#pragma unroll
      for (int slot = 0; slot < kColumnsPerThread; ++slot) {
        if (left + slot * kWarp + lane() >= right) break;
        const auto partials = IouPair<Kind, T>(box, others[slot], problem.epsilons).partials(weights[slot]);
        by_box = by_box + partials.first;
        by_others[slot] = by_others[slot] + partials.second;
      }
      const Box<T> share = warp_sum(box_gradient<Kind>(box, by_box));
      if (lane() == 0) store(own_rows + row, left == first ? share : load(own_rows + row) + share);
    }

#pragma unroll
    for (int slot = 0; slot < kColumnsPerThread; ++slot) {
      warp_shares[warp()][slot * kWarp + lane()] = {box_gradient<Kind>(others[slot], by_others[slot])};
    }
    __syncthreads();
    if (const int column = threadIdx.x; column < kTileColumns && left + column < right) {
      Box<T> share = {};
      for (int source = 0; source < kWarps; ++source) share = share + load(&warp_shares[source][column].value);
      store(column_shares + band * problem.columns + left + column, share);
    }
    __syncthreads();
  }
}

// One side's gradient, [batch, boxes], as the sum of `count` shares. A group of `width` lanes adds up each box.
template <class T>
struct Shares {
  Shares(Device& device, int64_t batch, int64_t count, int64_t boxes, Box<T>* gradient)
      : batch(batch), count(count), boxes(boxes), gradient(gradient) {
    values = count == 1 ? gradient : device.allocate<Box<T>>(batch * count * boxes);
    while (width < kWarp && 2 * width < count) width *= 2;
    blocks = count == 1 ? 0 : divide_up(batch * boxes * width, kBlock);
  }

  __device__ void add_up(int64_t thread) const {
    const int64_t box = thread / width, image = box / boxes;
    Box<T> sum = {};
    for (int64_t share = thread % width; image < batch && share < count; share += width) {
      sum = sum + load(values + (image * count + share) * boxes + box % boxes);
    }
    sum = warp_sum(sum, width);
    if (image < batch && thread % width == 0) store(gradient + box, sum);
  }

  int64_t batch, count, boxes, blocks;
  Box<T>*gradient, *values;
  int width = 1;
};

template <class T>
__global__ void __launch_bounds__(kBlock) totals_kernel(Shares<T> rows, Shares<T> columns) {
  if (blockIdx.x < rows.blocks) {
    rows.add_up(global_thread());
  } else {
    columns.add_up(global_thread() - rows.blocks * kBlock);
  }
}

template <class T>
void solve(Device& device, const BoxIouBackward<T>& problem) {
  const Pieces pieces(problem.rows, problem.columns, kLeastPieceRows, kTileColumns);
  const Shares<T> rows(device, problem.batch, pieces.across, problem.rows, problem.gradient1);
  const Shares<T> columns(device, problem.batch, pieces.down, problem.columns, problem.gradient2);
  with_iou_kind(problem.kind, [&]<IouKind Kind>() {
    device.launch(shares_kernel<Kind, T>, problem.batch * pieces.down * pieces.across, kBlock, problem, pieces,
                  rows.values, columns.values);
  });
  device.launch(totals_kernel<T>, rows.blocks + columns.blocks, kBlock, rows, columns);
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_COMPUTE_KERNELS(BoxIouBackward)
