// Matching one image's truths to the priors, shared by match_priors and multibox_loss.
#pragma once

#include "core/cpu/anchor_index.h"
#include "core/cpu/ordering.h"
#include "ops/matching/problem.h"

namespace fastdet::FASTDET_ISA {

// One thread's working memory.
template <class T>
class Matcher {
 public:
  Matcher(const Matching<T>& matching, const AnchorIndex<T>& index);

  // For each prior, its truth's column or -1. It is padded with -1 to whole tiles, and valid until the next call.
  const Integer<T>* match(int64_t image);

 private:
  BestAnchor<T> propose(const Box<T>& box, Integer<T> truth) const;

  const Matching<T>& matching_;
  const AnchorIndex<T>& index_;
  Buffer<T> best_ious_, owner_ious_;        // by prior
  Buffer<Integer<T>> matches_, owners_;     // by prior
  Buffer<BestAnchor<T>> choices_;           // by truth
  Buffer<Entry<OrderKey<T>>> by_best_iou_;  // truths, and room to sort them
};

// Roughly, for one image.
template <class T>
int64_t matching_cycles(const Matching<T>& matching) {
  return matching.prior_count * (16 + matching.truths.count) / kLanes<T>;
}

}  // namespace fastdet::FASTDET_ISA
