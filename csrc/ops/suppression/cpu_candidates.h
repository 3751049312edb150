// The boxes of one group that suppression has yet to decide on.
#pragma once

#include "core/cpu/tiles.h"

namespace fastdet::FASTDET_ISA {

// Candidates are finite, and an inverted one is made empty, which changes none of its IoUs. So areas need no guards.
template <class V>
FASTDET_INLINE V plain_area(const Box<V>& box) {
  return (box.x2 - box.x1) * (box.y2 - box.y1);
}

// One array per coordinate, best box first. Those from `begin` to `end` are undecided.
template <class T>
class Candidates {
 public:
  explicit Candidates(int64_t capacity)
      : stride_(round_up(capacity, 16) + 16), coordinates_(4 * stride_), ids_(capacity + kLanes<T>) {}

  FASTDET_INLINE int64_t size() const { return end - begin; }
  FASTDET_INLINE uint32_t id(int64_t index) const { return ids_[index]; }
  FASTDET_INLINE Integers<T> ids(int64_t index) const { return load(ids_ + index); }

  FASTDET_INLINE Box<T> box(int64_t index) const {
    const T* x1 = coordinates_ + index;
    return {x1[0], x1[stride_], x1[2 * stride_], x1[3 * stride_]};
  }

  FASTDET_INLINE BoxTile<T> tile(int64_t index) const {
    const T* x1 = coordinates_ + index;
    return {load(x1), load(x1 + stride_), load(x1 + 2 * stride_), load(x1 + 3 * stride_)};
  }

  // Writes some lanes of a tile from `index` on, and returns the index after them.
  FASTDET_INLINE int64_t put(int64_t index, const BoxTile<T>& tile, Integers<T> tile_ids, LaneSet lanes) {
    T* x1 = coordinates_ + index;
    const int64_t stride = stride_;
    store_packed(ids_ + index, tile_ids, lanes);
    store_packed(x1, tile.x1, lanes);
    store_packed(x1 + stride, tile.y1, lanes);
    store_packed(x1 + 2 * stride, tile.x2, lanes);
    store_packed(x1 + 3 * stride, tile.y2, lanes);
    return index + size_of(lanes);
  }

  int64_t begin = 0, end = 0;

 private:
  int64_t stride_;
  Buffer<T> coordinates_;
  Buffer<Integer<T>> ids_;
};

// Decides all the candidates, in time about linear in their number. Writes the ids of the first `limit` that survive to
// `kept`, and returns how many there are.
template <class T>
int64_t suppress_on_grid(const Candidates<T>& candidates, OverlapLimit<T> most, int64_t limit, uint32_t* kept);

}  // namespace fastdet::FASTDET_ISA
