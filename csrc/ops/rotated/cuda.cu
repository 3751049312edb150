// Rotated box_iou and NMS. Upright hulls in the compute type rule out most pairs before any float64 work.
#include "ops/rotated/geometry.h"
#include "ops/rotated/problem.h"
#include "ops/suppression/cuda.cuh"

namespace fastdet::cuda {
namespace {

using Rectangle = rotated::Rectangle<double>;
using Pair = rotated::Pair<double>;

constexpr int kTileSide = 64;
// The exact IoU needs more registers than kMinResidentBlocks would leave it.
constexpr int kResidentBlocks = 2;

template <class T>
__device__ inline Rectangle load_rectangle(Strided<const T, 1> row) {
  return rotated::rectangle<double>(row[0], row[1], row[2], row[3], row[4]);
}

// Finite, because suppression drops a box that is not.
template <class T>
__device__ inline Box<T> rounded_to(const Box<double>& box) {
  constexpr double kMost = sizeof(T) == 4 ? 0x1.fffffep127 : 0x1p1023;
  const auto rounded = [=](double edge) { return T(rotated::clamped(edge, -kMost, double(kMost))); };
  return {rounded(box.x1), rounded(box.y1), rounded(box.x2), rounded(box.y2)};
}

// A block fills a square tile. It writes 0 for the pairs whose hulls are apart and queues the others, so that whole
// warps work on the exact IoU however few they are. The queue's order varies, and no result depends on it.
template <class T>
__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    rotated_iou_kernel(RotatedIou<T> problem, int row_tiles, int column_tiles) {
  __shared__ Rectangle boxes[2][kTileSide];
  __shared__ Aligned<Box<T>> hulls[2][kTileSide];
  __shared__ uint16_t queue[kTileSide * kTileSide];
  __shared__ int length;
  const int strip = blockIdx.x / column_tiles, image = strip / row_tiles;
  const int top = strip % row_tiles * kTileSide, left = blockIdx.x % column_tiles * kTileSide;
  const int rows = smaller(kTileSide, int(problem.rows) - top),
            columns = smaller(kTileSide, int(problem.columns) - left);
  const int side = threadIdx.x / kTileSide, slot = threadIdx.x % kTileSide;
  if (side < 2 && slot < (side ? columns : rows)) {
    boxes[side][slot] = load_rectangle(side ? problem.boxes2[image][left + slot] : problem.boxes1[image][top + slot]);
    hulls[side][slot] = {rounded_to<T>(rotated::hull(boxes[side][slot]))};
  }
  if (threadIdx.x == 0) length = 0;
  __syncthreads();

  T* tile = problem.iou + (image * problem.rows + top) * problem.columns + left;
  const Box<T> column_hull = load(&hulls[1][smaller(slot, columns - 1)].value);
  for (int row = side; row < rows; row += kBlock / kTileSide) {
    const bool is_near = slot < columns && touch(load(&hulls[0][row].value), column_hull);
    if (slot < columns && !is_near) tile[row * problem.columns + slot] = 0;
    if (const unsigned near = vote(is_near)) {
      const int first = from_lane(lane() == 0 ? atomicAdd(&length, __popc(near)) : 0, 0);
      if (is_near) queue[first + __popc(near & lanes_below())] = uint16_t(row * kTileSide + slot);
    }
  }
  __syncthreads();

  for (int index = threadIdx.x; index < length; index += kBlock) {
    const int row = queue[index] / kTileSide, column = queue[index] % kTileSide;
    tile[row * problem.columns + column] = T(Pair(boxes[0][row], boxes[1][column]).iou());
  }
}

template <class T>
void solve(Device& device, const RotatedIou<T>& problem) {
  const int64_t row_tiles = divide_up(problem.rows, kTileSide), column_tiles = divide_up(problem.columns, kTileSide);
  device.launch(rotated_iou_kernel<T>, problem.batch * row_tiles * column_tiles, kBlock, problem, int(row_tiles),
                int(column_tiles));
}

template <class T>
__global__ void __launch_bounds__(kBlock) hulls_kernel(Nms<T> problem, Rectangle* boxes, Box<T>* hulls) {
  const int64_t row = global_thread();
  if (row >= problem.count) return;
  const Rectangle box = load_rectangle(problem.boxes[row]);
  store(boxes + row, box);
  store(hulls + row, is_finite_rotated(problem.boxes[row]) ? rounded_to<T>(rotated::hull(box)) : nowhere<T>());
}

// Suppression sees only the hulls, and asks this whether two boxes conflict.
template <class T>
struct RotatedRule {
  static constexpr int kBlocks = kResidentBlocks;

  struct Candidate {
    __device__ bool is_suppressed_by(const Box<T>& other_hull, const int* other_row) const {
      if (!touch(core, other_hull)) return false;
      const Pair pair(load(boxes + *other_row), box);
      return T(pair.iou_bound()) > threshold && T(pair.iou()) > threshold;
    }

    const Rectangle* boxes;
    Rectangle box;
    Box<T> core;
    double size;
    T threshold;
  };

  __device__ Candidate candidate(const Box<T>&, const int* row, T threshold) const {
    const Rectangle box = load(boxes + *row);
    return {boxes, box, rounded_to<T>(rotated::core(box, threshold)), rotated::area(box), threshold};
  }

  const Rectangle* boxes;
};

template <class T>
void solve(Device& device, const RotatedNms<T>& problem) {
  Nms<T> upright = problem;
  Rectangle* boxes = device.allocate<Rectangle>(problem.count);
  Box<T>* hulls = device.allocate<Box<T>>(problem.count);
  device.launch(hulls_kernel<T>, divide_up(problem.count, kBlock), kBlock, upright, boxes, hulls);
  upright.boxes = as_matrix(hulls);
  suppress(device, upright, RotatedRule<T>{boxes});
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_COMPUTE_KERNELS(RotatedIou)
FASTDET_COMPUTE_KERNELS(RotatedNms)
