// nms and batched_nms. Boxes are sorted by score, then split by group, and groups run in parallel.
//
// A group is swept: the best tile of boxes is decided, then those that it keeps are tested against all the others,
// and the rest are packed together. That has no branch to mispredict, and is the fastest way while few boxes are left
// or each sweep removes many. Once it is not, cpu_grid.cpp takes over the rest. Many small groups with few overlaps go
// to cpu_pairs.cpp instead.
#include "ops/suppression/cpu.h"

#include "core/cpu/ordering.h"
#include "ops/suppression/cpu_candidates.h"
#include "ops/suppression/cpu_pairs.h"

namespace fastdet::FASTDET_ISA {
namespace {

// Rough costs in cycles, by which the method is chosen.
constexpr double kCyclesPerTileTest = 5, kGridCyclesPerBox = 15, kGridCyclesPerKept = 60, kGridSetUpCycles = 2500;

constexpr int64_t kSortCyclesPerBox = 12, kLeastBoxesForPairs = 512;

// Greedy NMS within one tile. Each lane in turn, if still alive, clears the later lanes that it overlaps too much:
//
//   lane      0 1 2 3 4 5 6 7
//   overlaps  1 0 1 1 0 0 1 0   with lane 2, above the threshold
//   later     0 0 0 1 1 1 1 1
//   cleared   0 0 0 1 0 0 1 0
template <class T>
FASTDET_INLINE LaneSet decide_tile(const MeasuredTile<T>& tile, const Box<T>* boxes, const T* areas, int size,
                                   OverlapLimit<T> most) {
  LaneSet alive = first_lanes<T>(size);
  for (int lane = 0; lane < size - 1; ++lane) {
    const Lanes<T> ious =
        signed_overlap(broadcast_box(boxes[lane]), broadcast(areas[lane]), tile.boxes, tile.areas, most.over_smaller);
    const LaneSet later = ~1u << lane;
    const LaneSet all_if_alive = -(alive >> lane & 1);  // a branch here could not be predicted
    alive &= ~(lanes_where(ious > most.threshold) & later & all_if_alive);
  }
  return alive;
}

// Decides the first tile of candidates, drops the later ones that it suppresses, and returns how many ids it wrote.
template <bool OverSmaller, class T>
int sweep(Candidates<T>& candidates, T threshold, uint32_t* kept) {
  constexpr int kStep = kLanes<T>;
  const OverlapLimit<T> most{threshold, OverSmaller};  // a constant keeps the choice out of the loops
  const int64_t first = candidates.begin, end = candidates.end;
  const int size = at_most<int64_t>(end - first, kStep);
  const BoxTile<T> head = candidates.tile(first);
  const Lanes<T> head_areas = plain_area(head);
  Box<T> boxes[kStep];
  T areas[kStep];
  store_tile(boxes, head);
  store(areas, head_areas);
  const LaneSet alive = decide_tile<T>({head, head_areas}, boxes, areas, size, most);
  int count = 0;
  for (int lane = 0; lane < size; ++lane) {
    boxes[count] = boxes[lane];
    areas[count] = areas[lane];
    kept[count] = candidates.id(first + lane);
    count += alive >> lane & 1;
  }

  int64_t written = candidates.begin = first + size;
  for (int64_t index = written; index < end; index += kStep) {
    const BoxTile<T> tile = candidates.tile(index);
    const Lanes<T> tile_areas = plain_area(tile);
    Lanes<T> worst = {};
    for (int slot = 0; slot < count; ++slot) {
      worst = at_least(worst, signed_overlap(broadcast_box(boxes[slot]), broadcast(areas[slot]), tile, tile_areas,
                                             most.over_smaller));
    }
    const LaneSet spared = ~lanes_where(worst > most.threshold) & first_lanes<T>(end - index);
    written = candidates.put(written, tile, candidates.ids(index), spared);
  }
  candidates.end = written;
  return count;
}

// For `left` boxes of which `room` may be kept, judged by how many recent sweeps kept among the boxes removed.
template <class T>
bool grid_is_cheaper(double left, double room, double lately_kept, double lately_removed) {
  const double future_kept = at_most(left * lately_kept / lately_removed, room);
  const double mean_left = left - future_kept * lately_removed / lately_kept / 2;
  return future_kept * mean_left * kCyclesPerTileTest / kLanes<T> >
         kGridSetUpCycles + left * kGridCyclesPerBox + future_kept * kGridCyclesPerKept;
}

// `suppress` for one group, whose box for an id is `boxes[row_of(id)]`.
template <class T, class RowOf>
int64_t suppress_group(Strided<const T, 2> boxes, RowOf row_of, uint32_t* ids, int64_t count, OverlapLimit<T> most,
                       int64_t limit, Candidates<T>& candidates) {
  candidates.begin = candidates.end = 0;
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    const auto row = [&](int64_t lane) FASTDET_LAMBDA { return int64_t(row_of(ids[first + lane])); };
    const TileRows<T, T> rows(boxes, count - first, row);
    BoxTile<T> tile = rows.template tile<Box>();
    const LaneSet finite = lanes_where(nan_unless_finite(tile) == 0) & first_lanes<T>(count - first);
    tile.x2 = at_least(tile.x2, tile.x1);
    tile.y2 = at_least(tile.y2, tile.y1);
    const auto tile_ids =
        __builtin_convertvector(load_first<uint32_t, kLanes<T>>(ids + first, count - first), Integers<T>);
    candidates.end = candidates.put(candidates.end, tile, tile_ids, finite);
  }

  // One sweep says little on narrow vectors, so the choice rests on a running account that forgets slowly.
  double lately_kept = 0, lately_removed = 0;
  int64_t kept = 0;
  while (candidates.size() > 0 && kept < limit) {
    const int64_t before = candidates.size();
    const int64_t added = most.over_smaller ? sweep<true>(candidates, most.threshold, ids + kept)
                                            : sweep<false>(candidates, most.threshold, ids + kept);
    kept += added;
    lately_kept = lately_kept / 2 + added;
    lately_removed = lately_removed / 2 + (before - candidates.size());
    if (candidates.size() > 8 * kLanes<T> && kept < limit &&
        grid_is_cheaper<T>(candidates.size(), limit - kept, lately_kept, lately_removed)) {
      return kept + suppress_on_grid(candidates, most, limit - kept, ids + kept);
    }
  }
  return at_most(kept, limit);
}

// Ranks ordered by group, and where each group begins. Some groups may be empty.
class GroupedRanks {
 public:
  GroupedRanks(Strided<const int64_t, 1> groups, const uint32_t* ranked, int64_t count)
      : ranks(count), starts(count + kSpareIds) {
    const Buffer<int64_t> ids(count);
    int64_t lowest = INT64_MAX, highest = INT64_MIN;
    for (int64_t rank = 0; rank < count; ++rank) ids[rank] = groups[ranked[rank]];
    for (int64_t rank = 0; rank < count; ++rank) {
      lowest = at_most(lowest, ids[rank]);
      highest = at_least(highest, ids[rank]);
    }
    const uint64_t range = uint64_t(highest) - uint64_t(lowest);
    if (range < kLanes<uint32_t> / 2) {
      filter_ids(ids, count, lowest, range + 1);
    } else if (range < uint64_t(count + kSpareIds)) {
      count_ids(ids, count, lowest, range + 1);
    } else {
      sort_ids(ids, count);
    }
  }

  const Buffer<uint32_t> ranks, starts;
  int64_t group_count = 0;

 private:
  // Ids are counted directly if their range exceeds their number by no more than this, as class labels' does.
  static constexpr int64_t kSpareIds = 256;

  // A pass for each of very few groups. Counting them would wait on the same counter again and again.
  void filter_ids(const int64_t* ids, int64_t count, int64_t lowest, int64_t range) {
    const Buffer<uint32_t> buffer(count);
    uint32_t *numbers = buffer, *sorted = ranks, size = 0;
    for (int64_t rank = 0; rank < count; ++rank) numbers[rank] = ids[rank] - lowest;
    for (uint32_t group = 0; group < range; ++group) {
      starts[group] = size;
      for (int64_t first = 0; first < count; first += kLanes<uint32_t>) {
        const LaneSet lanes = lanes_where(load(numbers + first) == group) & first_lanes<uint32_t>(count - first);
        store_packed(sorted + size, counting_from<uint32_t>(first), lanes);
        size += size_of(lanes);
      }
    }
    starts[group_count = range] = count;
  }

  void count_ids(const int64_t* ids, int64_t count, int64_t lowest, int64_t range) {
    uint32_t *ends = starts + 1, *sorted = ranks;
    memset(starts, 0, (round_up(range, 16) + 1) * sizeof(uint32_t));
    for (int64_t rank = 0; rank < count; ++rank) ++ends[ids[rank] - lowest];
    counts_to_starts(ends, round_up(range, 16));
    for (int64_t rank = 0; rank < count; ++rank) sorted[ends[ids[rank] - lowest]++] = rank;
    group_count = range;
  }

  void sort_ids(const int64_t* ids, int64_t count) {
    const Buffer<Entry<uint64_t>> entries(2 * count);
    for (int64_t rank = 0; rank < count; ++rank) entries[rank] = {uint64_t(ids[rank]), uint64_t(rank)};
    sort<uint64_t>(entries, entries + count, count);
    for (int64_t index = 0; index < count; ++index) {
      ranks[index] = entries[index].index;
      starts[group_count] = index;
      group_count += index == 0 || entries[index].key != entries[index - 1].key;
    }
    starts[group_count] = count;
  }
};

// Lists the rows whose score is not NaN, best first, and counts them.
template <class T>
int64_t rank_by_score(Strided<const T, 1> scores, int64_t count, uint32_t* ranked) {
  const Buffer<Entry<OrderKey<T>>> entries(2 * count);
  int64_t unranked = 0;
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    const auto keys = ~order_keys<T>(load_first(scores.from(first), count - first));
    unranked += size_of(lanes_where(keys == 0));
    store_entries<OrderKey<T>>(entries + first, keys, counting_from<OrderKey<T>>(first));
  }
  // NaN would come first, and stretch the range of keys that the sort has to resolve.
  int64_t valid = count;
  if (unranked) {
    valid = 0;
    for (int64_t row = 0; row < count; ++row) {
      if (entries[row].key != 0) entries[valid++] = entries[row];
    }
  }
  sort<OrderKey<T>>(entries, entries + count, valid);
  for (int64_t rank = 0; rank < valid; ++rank) ranked[rank] = entries[rank].index;
  return valid;
}

template <class T>
void solve(const Nms<T>& problem) {
  const Buffer<uint32_t> ranked(problem.count);
  int64_t count = 0, kept = 0;
  const auto sort_scores = [&] { count = rank_by_score(problem.scores, problem.count, ranked); };
  const bool tries_pairs = problem.groups.data && problem.count >= kLeastBoxesForPairs;
  const Buffer<uint8_t> survives(tries_pairs ? problem.count : 0);
  bool is_decided = false;
  if (tries_pairs) {
    PairwiseNms<T> pairwise(problem);
    parallel_for(2, kSortCyclesPerBox * problem.count, [&](int64_t begin, int64_t end) {
      if (begin == 0) sort_scores();
      if (end == 2) is_decided = pairwise.start();
    });
    is_decided = is_decided && pairwise.finish(survives);
  } else {
    sort_scores();
  }
  const uint32_t* rows = ranked;
  int64_t* output = problem.kept;
  if (is_decided) {
    const uint8_t* marks = survives;
    for (int64_t rank = 0, end = count; rank < end; ++rank) {
      output[kept] = rows[rank];
      kept += marks[rows[rank]];
    }
  } else {
    kept = suppress(problem.boxes, problem.groups, ranked, count, OverlapLimit<T>{problem.iou_threshold}, count);
    for (int64_t index = 0; index < kept; ++index) output[index] = rows[index];
  }
  *problem.kept_count = kept;
}

}  // namespace

template <class T>
int64_t suppress(Strided<const T, 2> boxes, Strided<const int64_t, 1> groups, uint32_t* ranked, int64_t count,
                 OverlapLimit<T> most, int64_t limit) {
  if (most.threshold >= 1) {  // no overlap is above it, not even by rounding
    int64_t kept = 0;
    for (int64_t rank = 0; rank < count && kept < limit; ++rank) {
      ranked[kept] = ranked[rank];
      kept += is_finite(row_as<Box, T>(boxes[ranked[rank]]));
    }
    return kept;
  }
  if (!groups.data || count == 0) {
    Candidates<T> candidates(count);
    const auto itself = [](uint32_t row) FASTDET_LAMBDA { return row; };
    return suppress_group(boxes, itself, ranked, count, most, limit, candidates);
  }
  const GroupedRanks grouped(groups, ranked, count);
  const int64_t group_count = grouped.group_count;
  uint32_t* ranks = grouped.ranks;
  const uint32_t* starts = grouped.starts;
  parallel_for(group_count, 20 * divide_up(count, group_count), [&](int64_t begin, int64_t end) {
    uint32_t largest = 0;
    for (int64_t group = begin; group < end; ++group) largest = at_least(largest, starts[group + 1] - starts[group]);
    Candidates<T> candidates(largest);
    const auto row_of = [=](uint32_t rank) FASTDET_LAMBDA { return ranked[rank]; };
    for (int64_t group = begin; group < end; ++group) {
      uint32_t* members = ranks + starts[group];
      const int64_t size = starts[group + 1] - starts[group];
      const int64_t kept = size <= 1 ? size && is_finite(row_as<Box, T>(boxes[row_of(*members)]))
                                     : suppress_group(boxes, row_of, members, size, most, limit, candidates);
      fill<uint32_t>(members + kept, size - kept, count);  // a rank that no box has
    }
  });
  // Marked by one thread, because every group's ranks are spread over the same cache lines.
  const Buffer<uint8_t> survives(count + 1);
  memset(survives, 0, count);
  uint8_t* marks = survives;
  for (int64_t index = 0; index < count; ++index) marks[ranks[index]] = 1;
  int64_t kept = 0;
  for (int64_t rank = 0; rank < count; ++rank) {
    ranked[kept] = ranked[rank];
    kept += survives[rank];
  }
  return at_most(kept, limit);
}

template int64_t suppress(Strided<const float, 2>, Strided<const int64_t, 1>, uint32_t*, int64_t, OverlapLimit<float>,
                          int64_t);
template int64_t suppress(Strided<const double, 2>, Strided<const int64_t, 1>, uint32_t*, int64_t, OverlapLimit<double>,
                          int64_t);

template <class T>
void suppress_by_group(const Nms<T>& problem, int64_t cycles_per_box, DecideGroup<T> decide) {
  const Buffer<uint32_t> ranked(problem.count);
  const Buffer<uint8_t> survives(problem.count);
  const int64_t count = rank_by_score(problem.scores, problem.count, ranked);
  if (problem.groups.data && count > 0) {
    const GroupedRanks grouped(problem.groups, ranked, count);
    uint32_t* rows = grouped.ranks;
    for (int64_t index = 0; index < count; ++index) rows[index] = ranked[rows[index]];
    const int64_t cycles = cycles_per_box * divide_up(count, grouped.group_count);
    parallel_for(grouped.group_count, cycles, [&](int64_t begin, int64_t end) {
      for (const uint32_t* start = grouped.starts + begin; start < grouped.starts + end; ++start) {
        if (start[1] > start[0]) decide(problem, rows + start[0], start[1] - start[0], survives);
      }
    });
  } else if (count > 0) {
    decide(problem, ranked, count, survives);
  }
  int64_t kept = 0;
  for (int64_t rank = 0; rank < count; ++rank) {
    problem.kept[kept] = ranked[rank];
    kept += survives[ranked[rank]];
  }
  *problem.kept_count = kept;
}

template void suppress_by_group(const Nms<float>&, int64_t, DecideGroup<float>);
template void suppress_by_group(const Nms<double>&, int64_t, DecideGroup<double>);

}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(Nms)
