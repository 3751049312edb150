// nms and batched_nms. Boxes are sorted by score, then split by group, and groups run in parallel.
//
// A group is swept: the best tile of boxes settles among itself, then its winners are tested against all the others,
// which close ranks. That has no branch to mispredict, and is the fastest way while few boxes are left or each sweep
// removes many. Once it is not, nms_grid.cpp takes over the rest.
#include "nms.h"

#include "contenders.h"
#include "ordering.h"

namespace fastdet::FASTDET_ISA {
namespace {

// Rough costs in cycles, by which the method is chosen.
constexpr double kCyclesPerTileTest = 5, kGridCyclesPerBox = 15, kGridCyclesPerWinner = 60, kGridSetUpCycles = 2500;

// Settles the first tile of contenders, drops those that its winners suppress, and returns how many ids it wrote.
template <class T>
int sweep(Contenders<T>& contenders, T threshold, uint32_t* kept) {
  constexpr int kStep = kLanes<T>;
  const int64_t first = contenders.begin, end = contenders.end;
  const int size = at_most<int64_t>(end - first, kStep);
  const BoxTile<T> head = contenders.tile(first);
  const Lanes<T> head_areas = plain_area(head);
  Box<T> winners[kStep];
  T areas[kStep];
  store_tile(winners, head);
  store(areas, head_areas);
  LaneSet alive = first_lanes<T>(size);
  for (int lane = 0; lane < size - 1; ++lane) {
    const Lanes<T> overlaps = overlap(broadcast_box(winners[lane]), broadcast(areas[lane]), head, head_areas);
    alive &= ~(lanes_where(overlaps > threshold) & (~1u << lane) & -(alive >> lane & 1));
  }
  int count = 0;
  for (int lane = 0; lane < size; ++lane) {
    winners[count] = winners[lane];
    areas[count] = areas[lane];
    kept[count] = contenders.id(first + lane);
    count += alive >> lane & 1;
  }

  int64_t written = contenders.begin = first + size;
  for (int64_t index = written; index < end; index += kStep) {
    const BoxTile<T> tile = contenders.tile(index);
    const Lanes<T> tile_areas = plain_area(tile);
    Lanes<T> worst = {};
    for (int winner = 0; winner < count; ++winner) {
      worst = at_least(worst, overlap(broadcast_box(winners[winner]), broadcast(areas[winner]), tile, tile_areas));
    }
    const LaneSet spared = ~lanes_where(worst > threshold) & first_lanes<T>(end - index);
    written = contenders.put(written, tile, contenders.ids(index), spared);
  }
  contenders.end = written;
  return count;
}

// For `left` boxes of which `room` may be kept, judged by how many winners recent sweeps had among the boxes removed.
template <class T>
bool grid_is_cheaper(double left, double room, double winners, double removed) {
  const double future_winners = at_most(left * winners / removed, room);
  const double mean_left = left - future_winners * removed / winners / 2;
  return future_winners * mean_left * kCyclesPerTileTest / kLanes<T> >
         kGridSetUpCycles + left * kGridCyclesPerBox + future_winners * kGridCyclesPerWinner;
}

// `suppress` for one group, whose box for an id is `boxes[row_of(id)]`.
template <class T, class RowOf>
int64_t suppress_group(const Box<T>* boxes, RowOf row_of, uint32_t* ids, int64_t count, T threshold, int64_t limit,
                       Contenders<T>& contenders) {
  contenders.begin = contenders.end = 0;
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    const auto row = [&](int64_t lane) FASTDET_LAMBDA { return int64_t(row_of(ids[first + lane])); };
    const TileRows<T, T> rows(reinterpret_cast<const T*>(boxes), 4, count - first, row);
    BoxTile<T> tile = rows.template four_columns<Box>();
    const LaneSet finite = lanes_where(nan_unless_finite(tile) == 0) & first_lanes<T>(count - first);
    tile.x2 = at_least(tile.x2, tile.x1);
    tile.y2 = at_least(tile.y2, tile.y1);
    const auto tile_ids =
        __builtin_convertvector(load_first<uint32_t, kLanes<T>>(ids + first, count - first), Integers<T>);
    contenders.end = contenders.put(contenders.end, tile, tile_ids, finite);
  }

  // One sweep says little on narrow vectors, so the choice rests on a running account that forgets slowly.
  double winners = 0, removed = 0;
  int64_t kept = 0;
  while (contenders.size() > 0 && kept < limit) {
    const int64_t before = contenders.size(), won = sweep(contenders, threshold, ids + kept);
    kept += won;
    winners = winners / 2 + won;
    removed = removed / 2 + (before - contenders.size());
    if (contenders.size() > 8 * kLanes<T> && kept < limit &&
        grid_is_cheaper<T>(contenders.size(), limit - kept, winners, removed)) {
      return kept + suppress_on_grid(contenders, threshold, limit - kept, ids + kept);
    }
  }
  return at_most(kept, limit);
}

// Ranks ordered by group, and where each group begins. Some groups may be empty.
class GroupedRanks {
 public:
  GroupedRanks(const int64_t* groups, const uint32_t* ranked, int64_t count) : ranks(count), starts(count + kSpareIds) {
    const Buffer<int64_t> ids(count);
    int64_t lowest = INT64_MAX, highest = INT64_MIN;
    for (int64_t rank = 0; rank < count; ++rank) ids[rank] = groups[ranked[rank]];
    for (int64_t rank = 0; rank < count; ++rank) {
      lowest = at_most(lowest, ids[rank]);
      highest = at_least(highest, ids[rank]);
    }
    const uint64_t range = uint64_t(highest) - uint64_t(lowest);
    if (range < uint64_t(count + kSpareIds)) {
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
int64_t rank_by_score(const T* scores, int64_t count, uint32_t* ranked) {
  const Buffer<Entry<OrderKey<T>>> entries(2 * count);
  int64_t unranked = 0;
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    const auto keys = ~order_keys<T>(load_first(scores + first, count - first));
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
  const int64_t count = rank_by_score(problem.scores, problem.count, ranked);
  const int64_t kept = suppress(problem.boxes, problem.groups, ranked, count, problem.iou_threshold, count);
  for (int64_t index = 0; index < kept; ++index) problem.kept[index] = ranked[index];
  *problem.kept_count = kept;
}

}  // namespace

template <class T>
int64_t suppress(const Box<T>* boxes, const int64_t* groups, uint32_t* ranked, int64_t count, T iou_threshold,
                 int64_t limit) {
  if (!groups || count == 0) {
    Contenders<T> contenders(count);
    const auto itself = [](uint32_t row) FASTDET_LAMBDA { return row; };
    return suppress_group(boxes, itself, ranked, count, iou_threshold, limit, contenders);
  }
  const GroupedRanks grouped(groups, ranked, count);
  const int64_t group_count = grouped.group_count;
  uint32_t* ranks = grouped.ranks;
  const uint32_t* starts = grouped.starts;
  parallel_for(group_count, 20 * divide_up(count, group_count), [&](int64_t begin, int64_t end) {
    uint32_t largest = 0;
    for (int64_t group = begin; group < end; ++group) largest = at_least(largest, starts[group + 1] - starts[group]);
    Contenders<T> contenders(largest);
    const auto row_of = [=](uint32_t rank) FASTDET_LAMBDA { return ranked[rank]; };
    for (int64_t group = begin; group < end; ++group) {
      uint32_t* members = ranks + starts[group];
      const int64_t size = starts[group + 1] - starts[group];
      const int64_t kept = size <= 1 ? size && is_finite(boxes[row_of(*members)])
                                     : suppress_group(boxes, row_of, members, size, iou_threshold, limit, contenders);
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

template int64_t suppress(const Box<float>*, const int64_t*, uint32_t*, int64_t, float, int64_t);
template int64_t suppress(const Box<double>*, const int64_t*, uint32_t*, int64_t, double, int64_t);
FASTDET_COMPUTE_KERNELS(Nms)

}  // namespace fastdet::FASTDET_ISA
