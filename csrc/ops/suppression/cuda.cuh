// Exact greedy NMS in linear memory, with all boxes decided at once.
//
// Boxes are sorted, and bit tables are built that say which boxes start before, or end after, each of a sample of
// coordinates, and which share a group's hash. ANDing five rows gives a box those that may suppress it, 64 to a word.
// Then warps draw boxes in order. A box waits only for those better boxes that really overlap it too much: it goes once
// one of them is kept, and stays once all are gone. It never waits for a later box, so there is always progress.
//
// A Rule says which boxes conflict. Its `candidate(box, &row, threshold)` has a `size`, a `core` that any box which
// suppresses it touches, and `is_suppressed_by(other box, &other row)`. Its `kBlocks` share a multiprocessor.
#pragma once

#include "core/cuda/geometry.cuh"
#include "core/cuda/selection.cuh"
#include "ops/suppression/problem.h"

namespace fastdet::cuda {
namespace {

using Word = unsigned long long;
constexpr int kWordBits = 64;
constexpr int kSides = 4;  // tables for the four sides of a box; a fifth is for groups
constexpr int kTableRowBits = 7, kTableRows = 1 << kTableRowBits;
constexpr int kTableTileWords = 4, kTableTile = kTableTileWords * kWordBits;
// Up to here, counting the better scores in one launch beats the several launches of a radix sort.
constexpr int kMaxCountingSort = 12288;
constexpr int kCountedPerWarp = 4;

template <class T>
struct NmsScratch {
  int64_t words;
  int* order;
  Box<T>* boxes;    // sorted
  int64_t* groups;  // sorted; null for one group
  T* edges;         // [kSides, kTableRows]
  Word* tables;     // [kSides + 1, kTableRows, words]
  Word *kept, *removed;
  int* counters;  // the next box to draw, and the number kept
};

template <class T>
__global__ void __launch_bounds__(kBlock) counting_sort_kernel(Strided<const T, 1> scores, int count, int* order) {
  const int first = int(global_thread() / kWarp) * kCountedPerWarp;
  if (first >= count) return;
  Rank<T> own[kCountedPerWarp];
  int better[kCountedPerWarp] = {};
#pragma unroll
  for (int slot = 0; slot < kCountedPerWarp; ++slot) {
    own[slot] = rank_of(scores[smaller(first + slot, count - 1)], first + slot);
  }
#pragma unroll 8
  for (int index = lane(); index < count; index += kWarp) {
    const Rank<T> other = rank_of(scores[index], index);
#pragma unroll
    for (int slot = 0; slot < kCountedPerWarp; ++slot) better[slot] += other > own[slot];
  }
#pragma unroll
  for (int slot = 0; slot < kCountedPerWarp; ++slot) {
    const int position = warp_sum(better[slot]);
    if (lane() == 0 && first + slot < count) order[position] = first + slot;
  }
}

template <class T>
__global__ void sort_keys_kernel(Strided<const T, 1> scores, int count, OrderKey<T>* keys, int* indices) {
  const int64_t index = global_thread();
  if (index < count) keys[index] = ~order_key(scores[index]), indices[index] = int(index);
}

template <class T>
int* order_by_score(Device& device, Strided<const T, 1> scores, int count) {
  int* order = device.allocate<int>(count);
  if (count <= kMaxCountingSort) {
    const int64_t warps = divide_up(count, kCountedPerWarp);
    device.launch(counting_sort_kernel<T>, divide_up(warps * kWarp, kBlock), kBlock, scores, count, order);
    return order;
  }
  OrderKey<T>* keys = device.allocate<OrderKey<T>>(count);
  device.launch(sort_keys_kernel<T>, divide_up(count, kBlock), kBlock, scores, count, keys, order);
  return device.stable_sort_by_key(keys, order, count);
}

// Far sides are negated, so that every table holds "side <= edge". Two boxes touch when each side of one is at most
// the negated opposite side of the other.
template <class T>
__device__ inline T side_of(const Box<T>& box, int side) {
  return side == 0 ? box.x1 : side == 1 ? box.y1 : side == 2 ? -box.x2 : -box.y2;
}

// Fibonacci hashing, which spreads consecutive ids evenly.
__device__ inline int group_row(int64_t group) {
  return int(uint64_t(group) * 0x9e3779b97f4a7c15u >> (64 - kTableRowBits));
}

// A block fills one table's words for kTableTile boxes, a thread for each row.
template <class T>
__global__ void __launch_bounds__(kTableRows) nms_tables_kernel(Nms<T> problem, NmsScratch<T> scratch, int tables) {
  __shared__ T values[kTableTile];
  const int table = blockIdx.x % tables, tile = blockIdx.x / tables, row = threadIdx.x;
  for (int slot = threadIdx.x; slot < kTableTile; slot += kTableRows) {
    const int position = tile * kTableTile + slot;
    values[slot] = T(NAN);
    if (position >= problem.count) continue;
    const int index = scratch.order[position];
    if (table == kSides) {
      values[slot] = T(group_row(scratch.groups[position] = problem.groups[index]));
      continue;
    }
    Box<T> box = load_row<Box, T>(problem.boxes, index);
    if (!is_finite(box) || problem.scores[index] != problem.scores[index]) box = nowhere<T>();
    values[slot] = side_of(box, table);
    if (table == 0) store(scratch.boxes + position, box);
  }
  // Edges are sampled from the boxes, so they follow the data and ignore outliers. Row 0 lists every box.
  T edge = T(row);
  if (table < kSides) {
    edge = row == 0 ? T(INFINITY) : side_of(load_row<Box, T>(problem.boxes, row * problem.count / kTableRows), table);
    if (tile == 0) scratch.edges[table * kTableRows + row] = edge;
  }
  const int first_word = tile * kTableTileWords;
  if (table == 0 && row < kTableTileWords) scratch.kept[first_word + row] = scratch.removed[first_word + row] = 0;
  if (blockIdx.x == 0 && row == 0) scratch.counters[0] = 0;
  __syncthreads();

  const T lowest = table < kSides ? -T(INFINITY) : edge;
  for (int word = 0; word < kTableTileWords; ++word) {
    Word bits = 0;
#pragma unroll
    for (int bit = 0; bit < kWordBits; ++bit) {
      const T value = values[word * kWordBits + bit];
      if (value >= lowest && value <= edge) bits |= Word(1) << bit;
    }
    scratch.tables[(table * kTableRows + row) * scratch.words + first_word + word] = bits;
  }
}

// For the side `lane / 8`, the tightest table row that lists every box touching `core`.
template <class T>
__device__ inline int tightest_row(const T* edges, const Box<T>& core) {
  constexpr int kLanesPerSide = kWarp / kSides;
  const int side = lane() / kLanesPerSide;
  const T limit = -side_of(core, side ^ 2);
  T tightest = T(INFINITY);
  int best_row = 0;
#pragma unroll
  for (int step = 0; step < kTableRows / kLanesPerSide; ++step) {
    const int row = step * kLanesPerSide + lane() % kLanesPerSide;
    const T edge = edges[side * kTableRows + row];
    if (edge >= limit && edge < tightest) tightest = edge, best_row = row;
  }
  return side * kTableRows + index_of(warp_max(rank_of(-tightest, best_row), kLanesPerSide));
}

// The whole warp decides one box.
template <class T, class Rule>
__device__ inline bool survives(const NmsScratch<T>& scratch, const Rule& rule, int position, T iou_threshold) {
  const Box<T> box = load(scratch.boxes + position);
  if (!is_finite(box)) return false;
  const auto self = rule.candidate(box, scratch.order + position, iou_threshold);
  if (iou_threshold >= 1 || self.size == 0) return true;  // however many boxes coincide with it
  const int64_t group = scratch.groups ? scratch.groups[position] : 0;
  const int own_row = tightest_row(scratch.edges, self.core);
  const Word* rows[kSides];
#pragma unroll
  for (int side = 0; side < kSides; ++side) {
    rows[side] = scratch.tables + from_lane(own_row, side * kWarp / kSides) * scratch.words;
  }
  const Word* same_hash = scratch.tables + (kSides * kTableRows + group_row(group)) * scratch.words;
  const volatile Word *kept = scratch.kept, *removed = scratch.removed;

  for (int base = 0; base * kWordBits < position; base += kWarp) {
    const int word = base + lane(), earlier = position - word * kWordBits;
    Word untested = 0, awaited = 0;
    if (earlier > 0) {
      untested = rows[0][word] & rows[1][word] & rows[2][word] & rows[3][word] & ~removed[word];
      if (scratch.groups) untested &= same_hash[word];
      if (earlier < kWordBits) untested &= (Word(1) << earlier) - 1;
    }
    while (vote(untested | awaited)) {
      for (; untested && !awaited; untested &= untested - 1) {
        const int other = word * kWordBits + __ffsll(untested) - 1;
        const bool same_group = !scratch.groups || scratch.groups[other] == group;
        if (self.is_suppressed_by(load(scratch.boxes + other), scratch.order + other) & same_group) {
          awaited = untested & -untested;
        }
      }
      const Word now_kept = awaited ? kept[word] : 0, now_removed = awaited ? removed[word] : 0;
      if (vote(awaited & now_kept)) return false;
      awaited &= ~now_removed;
      untested &= ~now_removed;
    }
  }
  return true;
}

template <class T, class Rule>
__global__ void __launch_bounds__(kBlock, Rule::kBlocks)
    nms_decide_kernel(NmsScratch<T> scratch, Rule rule, int count, T iou_threshold) {
  while (true) {
    const int position = from_lane(lane() == 0 ? atomicAdd(scratch.counters, 1) : 0, 0);
    if (position >= count) return;
    Word* outcome = survives(scratch, rule, position, iou_threshold) ? scratch.kept : scratch.removed;
    if (lane() == 0) atomicOr(outcome + position / kWordBits, Word(1) << position % kWordBits);
  }
}

template <class T>
__global__ void __launch_bounds__(kImageBlock) nms_collect_kernel(NmsScratch<T> scratch, int count, int64_t* kept) {
  const int first = blockIdx.x * kImageBlock, position = first + threadIdx.x;
  int before = 0;
  for (int word = threadIdx.x; word < first / kWordBits; word += kImageBlock) before += __popcll(scratch.kept[word]);
  before = block_sum(before);
  const bool stays = position < count && (scratch.kept[position / kWordBits] >> position % kWordBits & 1);
  const Scan scan = block_scan(stays);
  if (stays) kept[before + scan.before] = scratch.order[position];
  if (position == count - 1) scratch.counters[1] = before + scan.total;
}

template <class T, class Rule>
void suppress(Device& device, const Nms<T>& problem, Rule rule) {
  const int count = int(problem.count), tables = problem.groups.data ? kSides + 1 : kSides;
  const int64_t tiles = divide_up(count, kTableTile), words = tiles * kTableTileWords;
  int* order = order_by_score(device, problem.scores, count);
  Word* bits = device.allocate<Word>((2 + (kSides + 1) * kTableRows) * words);
  const NmsScratch<T> scratch{words,
                              order,
                              device.allocate<Box<T>>(count),
                              problem.groups.data ? device.allocate<int64_t>(count) : nullptr,
                              device.allocate<T>(kSides * kTableRows),
                              bits + 2 * words,
                              bits,
                              bits + words,
                              device.allocate<int>(2)};
  device.launch(nms_tables_kernel<T>, tiles * tables, kTableRows, problem, scratch, tables);
  device.launch(nms_decide_kernel<T, Rule>,
                divide_up(smaller(problem.count * kWarp, device.resident_threads()), kBlock), kBlock, scratch, rule,
                count, problem.iou_threshold);
  device.launch(nms_collect_kernel<T>, divide_up(count, kImageBlock), kImageBlock, scratch, count, problem.kept);
  *problem.kept_count = device.wait_for(scratch.counters + 1);
}

}  // namespace
}  // namespace fastdet::cuda
