// The sort is a radix sort on only the leading bits in which the keys differ: two or three passes separate nearly all
// of them, however wide they are. The few runs left in disorder are then sorted in the same way.
//
// Selection is quickselect with vector compaction. Its pivot comes from a sorted sample, just past the wanted rank.
#include "core/cpu/ordering.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kInsertionLimit = 12;
// A digit's counters, and the lines that a pass writes to, should stay in the cache.
constexpr int kMostDigitBits = 11;
constexpr int kSampleSize = 32;

FASTDET_INLINE int bit_width(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

template <class Key>
FASTDET_INLINE bool precedes(const Entry<Key>& a, const Entry<Key>& b) {
  if constexpr (sizeof(Key) == 4) return (uint64_t(a.key) << 32 | a.index) < (uint64_t(b.key) << 32 | b.index);
  return (a.key < b.key) | ((a.key == b.key) & (a.index < b.index));
}

template <class Key>
void insertion_sort(Entry<Key>* entries, int64_t count) {
  for (int64_t next = 1; next < count; ++next) {
    const Entry<Key> entry = entries[next];
    int64_t position = next;
    for (; position > 0 && precedes(entry, entries[position - 1]); --position)
      entries[position] = entries[position - 1];
    entries[position] = entry;
  }
}

// The first entry from `index` on that precedes the one before it, or at least `count`.
template <class Key>
FASTDET_INLINE int64_t next_in_disorder(const Entry<Key>* entries, int64_t index, int64_t count) {
  if constexpr (sizeof(Key) == 4 && kLanes<uint64_t> > 2) {
    const auto key_first = [&](int64_t first) FASTDET_LAMBDA {
      const Lanes<uint64_t> pairs = load(reinterpret_cast<const uint64_t*>(entries + first));
      return pairs << 32 | pairs >> 32;
    };
    for (; index + kLanes<uint64_t> <= count; index += kLanes<uint64_t>) {
      if (const LaneSet lanes = lanes_where(key_first(index) < key_first(index - 1))) return index + lowest_of(lanes);
    }
  }
  while (index < count && !precedes(entries[index], entries[index - 1])) ++index;
  return index;
}

// A stable sort on `Passes` digits of (key - lowest) >> shift.
template <int Passes, class Key>
__attribute__((noinline)) void radix_sort(Entry<Key>* entries, Entry<Key>* spare, int64_t count, Key lowest, int shift,
                                          int digit_bits) {
  const uint32_t digits = 1 << digit_bits;
  const auto digit = [=](Key key, int pass)
                         FASTDET_LAMBDA { return (key - lowest) >> (shift + pass * digit_bits) & (digits - 1); };
  uint32_t starts[Passes][1 << kMostDigitBits];
  for (auto& counts : starts) memset(counts, 0, digits * sizeof(uint32_t));
  for (int64_t index = 0; index < count; ++index) {
    const Key key = entries[index].key;
    for (int pass = 0; pass < Passes; ++pass) ++starts[pass][digit(key, pass)];
  }
  for (auto& counts : starts) counts_to_starts(counts, digits);
  Entry<Key>*from = entries, *to = spare;
  for (int pass = 0; pass < Passes; ++pass) {
    for (int64_t index = 0; index < count; ++index) {
      to[starts[pass][digit(from[index].key, pass)]++] = from[index];
    }
    Entry<Key>* written = to;
    to = from;
    from = written;
  }
  if (from != entries) memcpy(entries, from, count * sizeof *entries);
}

template <class Key>
void sort_equal_keys(Entry<Key>* entries, Entry<Key>* spare, int64_t count) {
  bool in_order = true;
  for (int64_t index = 1; index < count; ++index) in_order &= entries[index - 1].index <= entries[index].index;
  if (in_order) return;
  const Key key = entries[0].key;
  for (int64_t index = 0; index < count; ++index) entries[index].key = entries[index].index;
  sort(entries, spare, count);
  for (int64_t index = 0; index < count; ++index) entries[index].key = key;
}

// Packs the keys for which `test` holds into `packed`, which may be `keys`, and counts them.
template <class Key, class Test>
FASTDET_INLINE int64_t pack_keys(const Key* keys, int64_t count, Key* packed, Test test) {
  int64_t found = 0;
  for (int64_t index = 0; index < count; index += kLanes<Key>) {
    const Lanes<Key> vector = load(keys + index);
    const LaneSet lanes = lanes_where(test(vector)) & first_lanes<Key>(count - index);
    store_packed(packed + found, vector, lanes);
    found += size_of(lanes);
  }
  return found;
}

// Each lane adds the lane 1 before it, then the lane 2 before it, and so on:
//
//   a b c d  ->  a ab bc cd  ->  a ab abc abcd
template <int Distance = 1>
FASTDET_INLINE Lanes<uint32_t> running_sums(Lanes<uint32_t> sums) {
  if constexpr (Distance >= kLanes<uint32_t>) {
    return sums;
  } else {
    const auto earlier = shuffle<[](int lane) { return kLanes<uint32_t> + lane - Distance; }>(Lanes<uint32_t>{}, sums);
    return running_sums<2 * Distance>(sums + earlier);
  }
}

}  // namespace

void counts_to_starts(uint32_t* counts, int64_t size) {
  Lanes<uint32_t> before = {};
  for (int64_t index = 0; index < size; index += kLanes<uint32_t>) {
    const Lanes<uint32_t> own = load(counts + index), sums = running_sums(own);
    store(counts + index, before + (sums - own));
    before += shuffle<[](int) { return kLanes<uint32_t> - 1; }>(sums, sums);
  }
}

template <class Key>
void sort(Entry<Key>* entries, Entry<Key>* spare, int64_t count) {
  if (count <= kInsertionLimit) return insertion_sort(entries, count);
  Key lowest = ~Key(0), highest = 0;
  for (int64_t index = 0; index < count; ++index) {
    lowest = at_most(lowest, entries[index].key);
    highest = at_least(highest, entries[index].key);
  }
  if (lowest == highest) return sort_equal_keys(entries, spare, count);

  // With this many more slots than entries, few share one, although floats crowd into their top binades.
  constexpr int kSpareBits = 8;
  const int bits = bit_width(highest - lowest), wanted = at_most(bits, bit_width(count) + kSpareBits);
  const int widest = at_most(bit_width(count) + 2, kMostDigitBits), passes = at_most<int>(divide_up(wanted, widest), 3);
  const int digit_bits = at_least(at_most<int>(divide_up(wanted, passes), widest), 4);
  const int shift = at_least(bits - passes * digit_bits, 0);
  constexpr decltype(&radix_sort<1, Key>) kByPasses[] = {radix_sort<1, Key>, radix_sort<2, Key>, radix_sort<3, Key>};
  kByPasses[passes - 1](entries, spare, count, lowest, shift, digit_bits);

  const auto slot = [&](int64_t index) { return (entries[index].key - lowest) >> shift; };
  for (int64_t index = 1; (index = next_in_disorder(entries, index, count)) < count; ++index) {
    int64_t begin = index - 1, end = index + 1;
    while (begin > 0 && slot(begin - 1) == slot(index)) --begin;
    while (end < count && slot(end) == slot(index)) ++end;
    sort(entries + begin, spare, end - begin);
    index = end;
  }
}

template <class Key>
Cut<Key> cut_highest(const Key* keys, Key* spare, int64_t count, int64_t wanted) {
  uint32_t random = 1;
  while (true) {
    Entry<Key> sample[2 * kSampleSize] = {};
    const int64_t size = at_most<int64_t>(count, kSampleSize);
    for (int64_t index = 0; index < size; ++index) {
      random = random * 1664525 + 1013904223;
      sample[index] = {~keys[size == count ? index : uint64_t(random) * count >> 32], 0};
    }
    sort(sample, sample + kSampleSize, size);
    const int64_t lean = size == count ? 0 : 2 * wanted < count ? 1 : -1;
    const Key pivot = ~sample[(wanted - 1) * size / count + lean].key;

    Integers<Key> above_lanes = {}, equal_lanes = {};
    const int64_t whole = count - count % kLanes<Key>;
    for (int64_t index = 0; index < whole; index += kLanes<Key>) {
      above_lanes -= load(keys + index) > pivot;
      equal_lanes -= load(keys + index) == pivot;
    }
    int64_t above = lane_sum(above_lanes), equal = lane_sum(equal_lanes);
    for (int64_t index = whole; index < count; ++index) {
      above += keys[index] > pivot;
      equal += keys[index] == pivot;
    }

    if (above >= wanted) {
      count = pack_keys(keys, count, spare, [=](Lanes<Key> vector) FASTDET_LAMBDA { return vector > pivot; });
    } else if (above + equal >= wanted) {
      return {pivot, wanted - above};
    } else {
      count = pack_keys(keys, count, spare, [=](Lanes<Key> vector) FASTDET_LAMBDA { return vector < pivot; });
      wanted -= above + equal;
    }
    keys = spare;
  }
}

template void sort(Entry<uint32_t>*, Entry<uint32_t>*, int64_t);
template void sort(Entry<uint64_t>*, Entry<uint64_t>*, int64_t);
template Cut<uint32_t> cut_highest(const uint32_t*, uint32_t*, int64_t, int64_t);
template Cut<uint64_t> cut_highest(const uint64_t*, uint64_t*, int64_t, int64_t);

}  // namespace fastdet::FASTDET_ISA
