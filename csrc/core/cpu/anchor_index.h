// An index that finds the anchors which overlap a box most, for every matcher.
//
// Neighbouring anchors are alike, so one bound on a box's IoU with a whole tile of them, itself computed for a vector
// of tiles at once, rules out most tiles, and one more level of it most groups of tiles. The bound takes the same
// monotonic steps as the IoU, so it needs no margin for rounding.
#pragma once

#include "core/cpu/tiles.h"

namespace fastdet::FASTDET_ISA {

enum class BoxFormat { kCorners, kCentred };

template <class T>
struct BestAnchor {
  T iou;           // 0 if there is none
  int64_t anchor;  // the first, among equals
};

// It is only read once built, so all threads can share one.
template <class T>
class AnchorIndex {
 public:
  AnchorIndex(Strided<const T, 2> anchors, int64_t count, BoxFormat format);

  // The number of anchors, rounded up to whole tiles. The extra ones have IoU 0 with everything.
  int64_t padded_count() const { return tile_count_ * kLanes<T>; }

  // Calls `visit(first, ious)`, in no set order, with the box's IoUs with the tile of anchors from `first` on. That
  // returns them, or 0 for any anchor that is not to count as the best. Every tile is visited that has an IoU of at
  // least `threshold`, or one above 0 that equals the best. An infinite threshold asks for the best alone.
  template <class Visit>
  FASTDET_INLINE BestAnchor<T> search(const Box<T>& query, T threshold, Visit visit) const {
    constexpr int kStep = kLanes<T>;
    const BoxTile<T> box = broadcast_box(query);
    const Lanes<T> box_area = area(box), zero = {};
    const MeasuredTile<T>* tiles = tiles_;
    Lanes<T> best = {};
    Integers<T> best_tile = {};
    T to_beat = 0;
    const auto promising = [&](const Summary& summary, int64_t count) FASTDET_LAMBDA {
      const Lanes<T> width = at_most(box.x2, summary.extent.x2) - at_least(box.x1, summary.extent.x1);
      const Lanes<T> height = at_most(box.y2, summary.extent.y2) - at_least(box.y1, summary.extent.y1);
      const Lanes<T> shared =
          at_least(at_most(width, summary.widest), zero) * at_least(at_most(height, summary.tallest), zero);
      const Lanes<T> bound = intersection_over_union(shared, box_area, summary.least_area);
      const LaneSet hopeless = lanes_where((bound < to_beat) | (shared == 0)) & lanes_where(bound < threshold);
      return ~hopeless & first_lanes<T>(count);
    };
    const auto search_tile = [&](int64_t tile) FASTDET_LAMBDA {
      const Lanes<T> ious = visit(tile * kStep, tiles[tile].iou_with({box, box_area}));
      best_tile = ious >= best ? broadcast(Integer<T>(tile)) : best_tile;
      best = at_least(best, ious);
    };
    const auto search_group = [&](int64_t group) FASTDET_LAMBDA {
      const LaneSet lanes = promising(tile_summaries_[group], tile_count_ - group * kStep);
      for_each_backwards(lanes, group * kStep, search_tile);
      if (lanes) to_beat = highest_lane(best);
    };
    // Backwards, because detectors list their few large anchors last, and those soon give a large box an IoU to beat.
    for (int64_t first = round_up(group_count_, kStep); (first -= kStep) >= 0;) {
      for_each_backwards(promising(group_summaries_[first / kStep], group_count_ - first), first, search_group);
    }
    const Integers<T> anchors = best_tile * kStep + counting_from<Integer<T>>(0);
    return {to_beat, lowest_lane(best == to_beat ? anchors : broadcast(Integer<T>(INT32_MAX)))};
  }

  // The box's best anchor. `truth` also replaces the best truth of each anchor within the threshold that it overlaps
  // more than `best_ious` says. Both arrays are padded.
  BestAnchor<T> offer(const Box<T>& box, Integer<T> truth, T threshold, T* best_ious, Integer<T>* best_truths) const {
    return search(box, threshold, [=](int64_t first, Lanes<T> ious) FASTDET_LAMBDA {
      const Lanes<T> earlier = load(best_ious + first);
      store(best_truths + first, ious > earlier ? broadcast(truth) : load(best_truths + first));
      store(best_ious + first, at_least(earlier, ious));
      return ious;
    });
  }

 private:
  // Each lane describes a set of anchors.
  struct Summary {
    BoxTile<T> extent;
    Lanes<T> widest, tallest, least_area;
  };

  // Calls `visit(first + lane)` for each of the lanes, from the highest down.
  template <class Visit>
  FASTDET_INLINE static void for_each_backwards(LaneSet lanes, int64_t first, Visit visit) {
    while (lanes) {
      const int lane = 31 - __builtin_clz(lanes);
      lanes ^= 1 << lane;
      visit(first + lane);
    }
  }

  int64_t tile_count_, group_count_;  // a group is as many tiles as a vector has lanes
  Buffer<MeasuredTile<T>> tiles_;
  Buffer<Summary> tile_summaries_, group_summaries_;  // a lane for each tile, and for each group
};

}  // namespace fastdet::FASTDET_ISA
