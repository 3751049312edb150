// Sorting and selection on unsigned keys, such as those of `order_key`.
#pragma once

#include "core/cpu/shuffles.h"
#include "core/cpu/vector_math.h"

namespace fastdet::FASTDET_ISA {

template <class Key>
struct Entry {
  Key key, index;  // the index is below 2^32
};

// Writes an entry for each lane.
template <class Key>
FASTDET_INLINE void store_entries(Entry<Key>* entries, Lanes<Key> keys, Lanes<Key> indices) {
  store(&entries->key, zip<kLanes<Key>, 0>(keys, indices));
  store(&entries[kLanes<Key> / 2].key, zip<kLanes<Key>, 1>(keys, indices));
}

// Sorts by rising key, then rising index. `spare` has room for as many entries.
template <class Key>
void sort(Entry<Key>* entries, Entry<Key>* spare, int64_t count);

// Replaces each count with the sum of those before it. The size is a multiple of 16.
void counts_to_starts(uint32_t* counts, int64_t size);

template <class Key>
struct Cut {
  Key key;       // the lowest that is taken
  int64_t ties;  // how many that equal it are taken
};

// Where to cut to take the `wanted` highest of the keys, for `wanted` in 1..count. Both arrays are Buffers of `count`.
template <class Key>
Cut<Key> cut_highest(const Key* keys, Key* spare, int64_t count, int64_t wanted);

}  // namespace fastdet::FASTDET_ISA
