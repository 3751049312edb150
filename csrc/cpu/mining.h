// Picking one image's hardest negatives, shared by mine_hard_negatives and multibox_loss.
#pragma once

#include "ordering.h"

namespace fastdet::FASTDET_ISA {

// One thread's working memory.
template <class T>
class Miner {
 public:
  Miner(int64_t count, double ratio) : count_(count), ratio_(ratio), keys_(count), spare_(count) {}

  // `is_positive(first)` compares a vector of priors from `first` on, and is false past the last prior. Calls
  // `pick(prior)` for each mined prior, in order.
  template <class IsPositive, class Pick>
  void mine(const T* loss, IsPositive is_positive, Pick pick) {
    const int64_t count = count_;
    Key* keys = keys_;
    Integers<T> positives = {};
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      const Integers<T> positive = is_positive(first);
      positives -= positive;
      store(keys + first, order_keys<T>(load_first(loss + first, count - first)) & ~Lanes<Key>(positive));
    }
    store(keys + count, Lanes<Key>{});  // key 0 is below every loss

    const int64_t quota = negative_quota(lane_sum(positives), count, ratio_);
    if (quota == 0) return;
    auto [cut, ties] = cut_highest<Key>(keys, spare_, count, quota);
    Key* picked = spare_;
    int64_t found = 0;
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      LaneSet lanes = lanes_where(load(keys + first) > cut);
      for (LaneSet tied = lanes_where(load(keys + first) == cut); tied && ties > 0; tied &= tied - 1, --ties) {
        lanes |= tied & -tied;
      }
      store_packed(picked + found, lane_numbers<Key>() + Key(first), lanes);
      found += size_of(lanes);
    }
    for (int64_t index = 0; index < found; ++index) pick(int64_t(picked[index]));
  }

 private:
  using Key = OrderKey<T>;

  int64_t count_;
  double ratio_;
  Buffer<Key> keys_, spare_;
};

}  // namespace fastdet::FASTDET_ISA
