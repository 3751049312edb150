// Picking one image's hardest negatives, shared by mine_hard_negatives and multibox_loss.
#pragma once

#include "core/cpu/ordering.h"
#include "core/cpu/tiles.h"
#include "ops/mining/problem.h"

namespace fastdet::FASTDET_ISA {

// One thread's working memory, for up to `capacity` losses.
template <class T>
class Miner {
 public:
  using Key = OrderKey<T>;

  explicit Miner(int64_t capacity) : keys_(capacity), spare_(capacity) {}

  // `is_positive(first)` compares a vector of priors from `first` on, and is false past the last. Counts the positives.
  template <class IsPositive>
  FASTDET_INLINE int64_t set_losses(Strided<const T, 1> losses, int64_t count, IsPositive is_positive) {
    Key* keys = keys_;
    Integers<T> positives = {};
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      const Integers<T> positive = is_positive(first);
      positives -= positive;  // true is -1
      store(keys + first, order_keys<T>(load_first(losses.from(first), count - first)) & ~Lanes<Key>(positive));
    }
    store(keys + count, Lanes<Key>{});  // key 0 is below every loss
    count_ = count;
    return lane_sum(positives);
  }

  // For a quota from 1 to the number of negatives.
  Cut<Key> cut(int64_t quota) { return cut_highest<Key>(keys_, spare_, count_, quota); }

  // Lists the negatives that the cut takes, in order, in a Buffer, and counts them.
  int64_t pick(Cut<Key> cut, Integer<T>* picked) const {
    const Key* keys = keys_;
    int64_t found = 0;
    for (int64_t first = 0, count = count_; first < count; first += kLanes<T>) {
      LaneSet lanes = lanes_where(load(keys + first) > cut.key);
      LaneSet tied = lanes_where(load(keys + first) == cut.key);
      for (; tied && cut.ties > 0; tied &= tied - 1, --cut.ties) lanes |= tied & -tied;
      store_packed(picked + found, counting_from<Integer<T>>(first), lanes);
      found += size_of(lanes);
    }
    return found;
  }

 private:
  int64_t count_ = 0;
  Buffer<Key> keys_, spare_;
};

}  // namespace fastdet::FASTDET_ISA
