// Matching one image's truths to the priors, shared by match_priors and multibox_loss.
#pragma once

#include "ordering.h"

namespace fastdet::FASTDET_ISA {

// The priors as tiles, with what bounds the IoU of a box with any prior of a tile. All threads share one.
template <class T>
struct PriorIndex {
  // Each lane describes a set of priors.
  struct Summary {
    BoxTile<T> extent;
    Lanes<T> widest, tallest, least_area;
  };

  PriorIndex(const Centred<T>* priors, int64_t count);

  int64_t tile_count, group_count;  // a group is as many tiles as a vector has lanes
  Buffer<MeasuredTile<T>> tiles;
  Buffer<Summary> tile_summaries, group_summaries;  // a lane for each tile, and for each group
};

// One thread's working memory.
template <class T>
class Matcher {
 public:
  Matcher(const Matching<T>& matching, const PriorIndex<T>& index);

  // For each prior, its truth's column or -1. It is padded with -1 to whole tiles, and valid until the next call.
  const Integer<T>* match(int64_t image);

 private:
  struct Choice {
    T iou;  // 0 if there is none
    int64_t prior;
  };

  template <bool IsFirst>
  Choice choose(const Box<T>& box, Integer<T> truth);

  const Matching<T>& matching_;
  const PriorIndex<T>& index_;
  Buffer<T> best_ious_, owner_ious_;        // by prior
  Buffer<Integer<T>> matches_, owners_;     // by prior
  Buffer<Choice> choices_;                  // by truth
  Buffer<Entry<OrderKey<T>>> by_best_iou_;  // truths, and room to sort them
};

// Roughly, for one image.
template <class T>
int64_t matching_cycles(const Matching<T>& matching) {
  return matching.prior_count * (16 + matching.truths.count) / kLanes<T>;
}

}  // namespace fastdet::FASTDET_ISA
