// A warp's share of the anchors, for every matcher. Neighbouring anchors are alike, so most truths miss their hull, and
// the warp rules those out 32 at a time.
#pragma once

#include "core/cuda/geometry.cuh"

namespace fastdet::cuda {

constexpr int kAnchorsPerLane = 2;  // few, as the largest anchors meet every truth, one after another
constexpr int kAnchorTile = kAnchorsPerLane * kWarp;

// A lane's slot holds anchor `first + slot * kWarp + lane()`. The whole warp calls each function.
template <class T>
class AnchorTile {
 public:
  template <class BoxOf>
  __device__ AnchorTile(int first, int64_t count, BoxOf box_of) : hull_(nowhere<T>()) {
#pragma unroll
    for (int slot = 0; slot < kAnchorsPerLane; ++slot) {
      const int anchor = first + slot * kWarp + lane();
      const Box<T> box = anchor < count ? box_of(anchor) : nowhere<T>();
      boxes_[slot] = is_finite(box) ? box : nowhere<T>();
      areas_[slot] = area(boxes_[slot]);
      hull_ = hull_of(hull_, boxes_[slot]);
      best_iou[slot] = 0;
      best_truth[slot] = -1;
    }
    hull_ = warp_hull(hull_);
  }

  // Takes in the 32 truths from `base` on. Calls `visit(truth - base, ious)` for each that may overlap an anchor.
  template <class Visit>
  __device__ void meet(const Truths<T>& truths, int64_t image, int base, Visit visit) {
    const bool present = base + lane() < truths.count;
    const Box<T> own_box = present ? load_row<Box, T>(truths.boxes[image], base + lane()) : nowhere<T>();
    const bool counts = present && is_object(own_box, truths.labels[image][base + lane()]);
    if (const unsigned objects = vote(counts); objects && best_truth[0] < 0) {
      for (int& truth : best_truth) truth = base + __ffs(objects) - 1;
    }
    for (unsigned near = vote(counts && touch(own_box, hull_)); near; near &= near - 1) {
      const int source = __ffs(near) - 1;
      const Box<T> truth = from_lane(own_box, source);
      const T truth_area = area(truth);
      T ious[kAnchorsPerLane];
#pragma unroll
      for (int slot = 0; slot < kAnchorsPerLane; ++slot) {
        ious[slot] = iou(truth, truth_area, boxes_[slot], areas_[slot]);
        if (ious[slot] > best_iou[slot]) best_iou[slot] = ious[slot], best_truth[slot] = base + source;
      }
      visit(source, ious);
    }
  }

  // Until an anchor overlaps a truth, its best is the first object, which a threshold of 0 accepts, or else -1.
  T best_iou[kAnchorsPerLane];
  int best_truth[kAnchorsPerLane];

 private:
  Box<T> boxes_[kAnchorsPerLane], hull_;
  T areas_[kAnchorsPerLane];
};

}  // namespace fastdet::cuda
