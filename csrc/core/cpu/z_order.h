// Ordering boxes so that neighbours in the list are neighbours in the image.
#pragma once

#include "core/cpu/ordering.h"

namespace fastdet::FASTDET_ISA {

// Sorts the rows by rising `key_of(row)`, and keeps the order of equals. Returns the sorted entries' keys in `entries`.
template <class Key, class KeyOf>
void sort_rows(uint32_t* rows, int64_t count, Entry<Key>* entries, KeyOf key_of) {
  for (int64_t place = 0; place < count; ++place) entries[place] = {key_of(rows[place]), Key(place)};
  sort<Key>(entries, entries + count, count);
  for (int64_t place = 0; place < count; ++place) entries[place].index = rows[entries[place].index];
  for (int64_t place = 0; place < count; ++place) rows[place] = entries[place].index;
}

// The 16 bits, each followed by a zero: abcd -> 0a0b0c0d.
FASTDET_INLINE uint32_t spread_bits(uint32_t bits) {
  bits = (bits | bits << 8) & 0x00ff00ff;
  bits = (bits | bits << 4) & 0x0f0f0f0f;
  bits = (bits | bits << 2) & 0x33333333;
  return (bits | bits << 1) & 0x55555555;
}

// Sorts rows, which are below `row_limit`, along a Z-order curve. Each `coordinate(row, axis)` counts by its rank, so
// outliers cost nothing. `entries` has room for twice the count.
template <class Key, class Coordinate>
void sort_in_z_order(uint32_t* rows, int64_t count, int64_t row_limit, Entry<Key>* entries, Coordinate coordinate) {
  const Buffer<uint32_t> codes(row_limit);
  memset(codes, 0, row_limit * sizeof(uint32_t));
  const uint64_t step = (uint64_t(1) << 48) / count;
  for (int axis = 0; axis < 2; ++axis) {
    sort_rows(rows, count, entries, [&](uint32_t row) { return order_key(coordinate(row, axis)); });
    for (int64_t rank = 0; rank < count; ++rank) codes[rows[rank]] |= spread_bits(rank * step >> 32) << axis;
  }
  sort_rows(rows, count, entries, [&](uint32_t row) { return Key(codes[row]); });
}

}  // namespace fastdet::FASTDET_ISA
