// match_anchors. A warp takes a tile of an image's anchors, and meets only the truths that touch its hull. For the
// rescue, an earlier launch of the same walk finds each truth's highest IoU, with an integer maximum.
#include "core/cuda/anchor_tile.cuh"
#include "ops/anchor_matching/problem.h"

namespace fastdet::cuda {
namespace {

// The bits of an IoU, which sort as it does.
template <class T>
using IouBits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;

template <class T>
__device__ inline IouBits<T> bits_of(T iou) {
  IouBits<T> bits;
  memcpy(&bits, &iou, sizeof bits);
  return bits;
}

template <class T>
__device__ inline AnchorTile<T> load_anchors(const MatchAnchors<T>& problem, int first) {
  return {first, problem.anchor_count, [&](int anchor) { return load_row<Box, T>(problem.anchors, anchor); }};
}

template <class T>
__global__ void __launch_bounds__(kBlock) highest_iou_kernel(MatchAnchors<T> problem, int tiles, IouBits<T>* highest) {
  const int64_t task = global_thread() / kWarp, image = task / tiles;
  if (image >= problem.truths.batch) return;
  AnchorTile<T> tile = load_anchors(problem, int(task % tiles) * kAnchorTile);
  for (int base = 0; base < problem.truths.count; base += kWarp) {
    T own_highest = 0;
    tile.meet(problem.truths, image, base, [&](int source, const T(&ious)[kAnchorsPerLane]) {
      T top = 0;
      for (const T overlap : ious) top = larger(top, overlap);
      top = warp_max(top);
      if (lane() == source) own_highest = top;
    });
    if (own_highest > 0) atomicMax(highest + image * problem.truths.count + base + lane(), bits_of(own_highest));
  }
}

// `highest` is null without the rescue.
template <class T>
__global__ void __launch_bounds__(kBlock)
    match_anchors_kernel(MatchAnchors<T> problem, int tiles, const IouBits<T>* highest) {
  const int64_t task = global_thread() / kWarp, image = task / tiles;
  if (image >= problem.truths.batch) return;
  const int first = int(task % tiles) * kAnchorTile;
  AnchorTile<T> tile = load_anchors(problem, first);
  bool rescued[kAnchorsPerLane] = {};
  for (int base = 0; base < problem.truths.count; base += kWarp) {
    const bool present = highest && base + lane() < problem.truths.count;
    const IouBits<T> own_highest = present ? highest[image * problem.truths.count + base + lane()] : 0;
    tile.meet(problem.truths, image, base, [&](int source, const T(&ious)[kAnchorsPerLane]) {
      const IouBits<T> wanted = from_lane(own_highest, source);
#pragma unroll
      for (int slot = 0; slot < kAnchorsPerLane; ++slot) rescued[slot] |= wanted != 0 && bits_of(ious[slot]) == wanted;
    });
  }
#pragma unroll
  for (int slot = 0; slot < kAnchorsPerLane; ++slot) {
    const int anchor = first + slot * kWarp + lane(), truth = tile.best_truth[slot];
    if (anchor >= problem.anchor_count) break;
    problem.matches[image * problem.anchor_count + anchor] =
        rescued[slot] ? truth : match_by_thresholds(tile.best_iou[slot], truth, problem.high, problem.low);
  }
}

template <class T>
void solve(Device& device, const MatchAnchors<T>& problem) {
  const int tiles = int(divide_up(problem.anchor_count, kAnchorTile));
  const int64_t blocks = divide_up(problem.truths.batch * tiles, kBlock / kWarp);
  IouBits<T>* highest = nullptr;
  if (problem.rescue) {
    highest = device.allocate_zeros<IouBits<T>>(problem.truths.batch * problem.truths.count);
    device.launch(highest_iou_kernel<T>, blocks, kBlock, problem, tiles, highest);
  }
  device.launch(match_anchors_kernel<T>, blocks, kBlock, problem, tiles, highest);
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_COMPUTE_KERNELS(MatchAnchors)
