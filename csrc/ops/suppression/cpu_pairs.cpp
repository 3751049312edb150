// Where few boxes overlap, the work of NMS is finding those that do, and that needs no order of scores.
//
// Rows are ordered by group. Each box's centre, and the cells within its reach, become 16-bit numbers, so one
// subtraction and one comparison test both axes of a pair. The few near pairs get an exact IoU, and the greedy rule is
// then applied to those that conflict.
#include "ops/suppression/cpu_pairs.h"

#include "core/cpu/ordering.h"
#include "core/cpu/tiles.h"
#include "ops/suppression/cpu_reach.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kWordLanes = kLanes<uint32_t>;
// Beyond these, sweeping is faster: the size of the average box's group, and the near pairs for each box.
constexpr int64_t kMostMeanGroupSize = 32 * kWordLanes, kMostPairsPerBox = 1;
// A tile is screened against this many boxes at a time, a bit for each.
constexpr int kRun = 16;
// Boxes are screened this many at a time, so that giving up wastes little.
constexpr int64_t kStage = 256;
constexpr int64_t kMostGroupSize = 1024, kMostRuns = kMostGroupSize / kRun + 2;
// The stores that note the end of a group, in positions.
constexpr int kGroupFill = 64;

using Words = Lanes<uint32_t>;
using Halves = Lanes<int16_t>;

// A word holds x in its low half and y in its high half. Cell numbers wrap around, which only adds near pairs.
template <class T>
FASTDET_INLINE Vector<uint32_t, kLanes<T>> pack_axes(Integers<T> x, Integers<T> y) {
  return __builtin_convertvector((Lanes<OrderKey<T>>(x) & 0xffff) | Lanes<OrderKey<T>>(y) << 16,
                                 Vector<uint32_t, kLanes<T>>);
}

// Cells are a small part of a typical box, judged by the geometric mean of a sample.
template <class T>
T cells_per_unit(const Nms<T>& problem) {
  constexpr int kSampleSize = 16;
  constexpr T kCellsPerBox = 64;
  Integer<T> bits = 0;  // a float's bits are about its logarithm
  int sampled = 0;
  for (int64_t row = 0; row < problem.count && sampled < kSampleSize; ++row) {
    const T size = area(row_as<Box, T>(problem.boxes[row]));
    if (can_overlap(size)) bits += Integers<T>(broadcast(size))[0] / kSampleSize, ++sampled;
  }
  if (bits == 0) return 1;
  const T scale = kCellsPerBox / square_root(Lanes<T>(Integers<T>{} + bits / sampled * kSampleSize)[0]);
  return scale < kInfinity<T> ? scale : 1;
}

// One thread's share of whole groups. Positions count from its start, which is `origin` among all of them.
template <class T>
class PairFinder {
 public:
  PairFinder(const Nms<T>& problem, T scale, int64_t origin, int64_t count, const uint32_t* rows,
             const uint32_t* group_ends, uint8_t* survives)
      : problem_(problem),
        cells_per_unit_(scale),
        origin_(origin),
        count_(count),
        rows_(rows + origin),
        group_ends_(group_ends + origin),
        survives_(survives + origin),
        centres_(count + kRun),
        firsts_(count),
        furthers_(count),
        hits_(kStage * kMostRuns),
        earlier_(kMostPairsPerBox * count + kStage),
        later_(kMostPairsPerBox * count + kStage) {}

  bool decide() {
    memset(survives_, 1, count_);
    for (int64_t first = 0; first < count_; first += kStage) {
      const int64_t end = at_most(first + kStage, count_);
      measure_up_to(group_ends_[end - 1] - origin_);
      if (!list_pairs(first, screen(first, end), kMostPairsPerBox * end + kStage / 2)) return false;
    }
    return resolve(test_pairs());
  }

 private:
  static constexpr int kStep = kLanes<T>;

  // Finds the cells of the boxes before position `end`, and drops those that are not finite.
  void measure_up_to(int64_t end) {
    const T factor = reach_factor(safe_threshold(problem_.iou_threshold)), scale = cells_per_unit_;
    const Strided<const T, 2> boxes = problem_.boxes;
    const uint32_t* rows = rows_;
    uint32_t *centres = centres_, *firsts = firsts_, *furthers = furthers_;
    int64_t first = measured_;
    for (; first < end; first += kStep) {
      const BoxTile<T> tile = listed_rows<T>(boxes, rows + first, count_ - first).template tile<Box>();
      const Lanes<T> width = tile.x2 - tile.x1, height = tile.y2 - tile.y1;
      // A tiny box reaches everywhere. Any cells will do for one that is empty or not finite.
      const Lanes<T> own_factor = width * height < T(kLeastArea) ? broadcast(kInfinity<T>) : broadcast(factor);
      const CellRange<T> x = cells_in_reach<T>(tile.x1, tile.x2, width * own_factor, scale);
      const CellRange<T> y = cells_in_reach<T>(tile.y1, tile.y2, height * own_factor, scale);
      const Integers<T> most = Integers<T>{} + 0xffff;
      store(centres + first, pack_axes<T>(cell_number<T>(centre(tile.x1, tile.x2) * scale),
                                          cell_number<T>(centre(tile.y1, tile.y2) * scale)));
      // The signs are flipped because x86 compares only signed numbers.
      store(firsts + first, pack_axes<T>(x.first, y.first) ^ 0x80008000);
      store(furthers + first, pack_axes<T>(at_most(x.further, most), at_most(y.further, most)) ^ 0x80008000);
      LaneSet not_finite = lanes_where(nan_unless_finite(tile) != 0) & first_lanes<T>(count_ - first);
      for (; not_finite; not_finite &= not_finite - 1) survives_[first + lowest_of(not_finite)] = 0;
    }
    measured_ = first;
  }

  // Lists a hit for each box of the stage and each run of later boxes of its group in which any is near, and counts
  // them.
  //
  //   bits 31..24  the box, from the stage's start
  //   bits 23..16  the run, from the one that starts after the stage's first box
  //   bits 15..0   which of the run's boxes are near
  int64_t screen(int64_t begin, int64_t end) {
    using Unsigned = Lanes<uint16_t>;
    const uint32_t* centres = centres_;
    uint32_t* hits = hits_;
    int64_t count = 0;
    for (int64_t first = begin; first < end; first += kWordLanes) {
      const int64_t size = at_most<int64_t>(end - first, kWordLanes), last = group_ends_[first + size - 1] - origin_;
      const Unsigned firsts = Unsigned(load(firsts_ + first));
      const Halves furthers = Halves(load(furthers_ + first));
      const Words group_ends = load_first(group_ends_ + first, size) - uint32_t(origin_);
      int64_t run = first / kRun * kRun + 1;
      Words label = counting_from<uint32_t>(first - begin) << 24 | uint32_t((run - begin) / kRun) << 16;
      Words later = ~bits_below(counting_from<uint32_t>(first + 1 - run));
      for (; run < last; run += kRun, label += 1 << 16, later = ~Words{}) {
        Unsigned beyond = {};  // bit i is for box run + i, on each axis
#pragma GCC unroll 16
        for (int step = kRun - 1; step >= 0; --step) {
          const Unsigned offsets = Unsigned(Words{} + centres[run + step]) - firsts;
          beyond = beyond + beyond - Unsigned(Halves(offsets) > furthers);
        }
        const Words near = ~(Words(beyond) | Words(beyond) >> 16) & bits_below(group_ends - uint32_t(run)) & later;
        const LaneSet lanes = lanes_where(near != 0) & first_lanes<uint32_t>(size);
        store_packed(hits + count, label | near, lanes);
        count += size_of(lanes);
      }
    }
    return count;
  }

  // For a signed count, which is clamped to a run.
  FASTDET_INLINE static Words bits_below(Words count) {
    const Lanes<int32_t> clamped = at_most(at_least(Lanes<int32_t>(count), Lanes<int32_t>{}), Lanes<int32_t>{} + kRun);
    return ((Words{} + 1) << Words(clamped)) - 1;
  }

  // Turns the hits of the stage from `begin` on into pairs, unless that makes more than `most` in all.
  bool list_pairs(int64_t begin, int64_t count, int64_t most) {
    uint32_t *hits = hits_, *earlier = earlier_, *later = later_;
    int64_t pairs = pairs_;
    // Each pass takes every hit's lowest bit, which leaves no branch to mispredict.
    for (int64_t left; count > 0; count = left) {
      if (pairs + count > most) return false;
      left = 0;
      for (int64_t index = 0; index < count; ++index, ++pairs) {
        const uint32_t hit = hits[index], rest = hit & (hit - 1);
        earlier[pairs] = begin + (hit >> 24);
        later[pairs] = begin + 1 + (hit >> 16 & 0xff) * kRun + lowest_of(hit);
        hits[left] = rest;
        left += (rest & 0xffff) != 0;
      }
    }
    pairs_ = pairs;
    return true;
  }

  // Keeps the pairs whose IoU is above the threshold, and counts them.
  int64_t test_pairs() {
    uint32_t *earlier = earlier_, *later = later_;
    int64_t conflicts = 0;
    for (int64_t first = 0; first < pairs_; first += kStep) {
      const auto boxes_at = [&](const uint32_t* positions) FASTDET_LAMBDA {
        const auto row = [&](int64_t lane) FASTDET_LAMBDA { return int64_t(rows_[positions[first + lane]]); };
        return TileRows<T, T>(problem_.boxes, pairs_ - first, row).template tile<Box>();
      };
      const BoxTile<T> a = boxes_at(earlier), b = boxes_at(later);
      const LaneSet lanes = lanes_where(signed_iou(a, area(a), b, area(b)) > problem_.iou_threshold);
      for (int lane = 0, size = at_most<int64_t>(pairs_ - first, kStep); lane < size; ++lane) {
        earlier[conflicts] = earlier[first + lane], later[conflicts] = later[first + lane];
        conflicts += lanes >> lane & 1;
      }
    }
    return conflicts;
  }

  // A box survives unless a better one that it conflicts with does. Each pass applies that rule to the last pass's
  // answer, which decides at least one more link of every chain of conflicts, and the fixed point is the greedy answer.
  // Chains are nearly always short. If they are not, this gives up.
  bool resolve(int64_t conflicts) {
    constexpr int kMostPasses = 16;
    const Strided<const T, 1> scores = problem_.scores;
    uint32_t *better = earlier_, *worse = later_;
    int64_t count = 0;
    for (int64_t pair = 0; pair < conflicts; ++pair) {
      const uint32_t a = better[pair], b = worse[pair];
      const T score_a = scores[rows_[a]], score_b = scores[rows_[b]];
      const uint32_t swap = (a ^ b) & -uint32_t(score_b > score_a);  // without a branch
      better[count] = a ^ swap, worse[count] = b ^ swap;
      count += !__builtin_isunordered(score_a, score_b);
    }
    const Buffer<uint8_t> buffer(count);
    uint8_t *suppresses = buffer, *survives = survives_;
    memset(suppresses, 1, count);
    for (int pass = 0; pass < kMostPasses; ++pass) {
      for (int64_t pair = 0; pair < count; ++pair) survives[worse[pair]] &= ~suppresses[pair];
      uint8_t changed = 0;
      for (int64_t pair = 0; pair < count; ++pair) {
        changed |= suppresses[pair] ^ survives[better[pair]];
        suppresses[pair] = survives[better[pair]];
      }
      if (!changed) return true;
      for (int64_t pair = 0; pair < count; ++pair) survives[worse[pair]] = 1;
    }
    return false;
  }

  const Nms<T>& problem_;
  const T cells_per_unit_;
  const int64_t origin_, count_;
  const uint32_t *const rows_, *const group_ends_;
  uint8_t* const survives_;
  int64_t measured_ = 0, pairs_ = 0;
  Buffer<uint32_t> centres_, firsts_, furthers_;  // by position
  Buffer<uint32_t> hits_;
  Buffer<uint32_t> earlier_, later_;  // the positions of each pair
};

}  // namespace

template <class T>
PairwiseNms<T>::PairwiseNms(const Nms<T>& problem)
    : problem_(problem), rows_(problem.count), group_ends_(problem.count + kGroupFill), survives_(problem.count) {}

template <class T>
bool PairwiseNms<T>::start() {
  constexpr int kShare = 5;  // with the grouping, a fifth takes about as long as the sort
  if (!order_by_group()) return false;
  cells_per_unit_ = cells_per_unit(problem_);
  decided_ = next_group(problem_.count / kShare);
  return decide(0, decided_);
}

template <class T>
bool PairwiseNms<T>::finish(uint8_t* survives) {
  constexpr int kCyclesPerBox = 20;
  const int64_t count = problem_.count;
  bool gave_up = false;
  parallel_for(count - decided_, kCyclesPerBox, [&](int64_t begin, int64_t end) {
    if (!decide(next_group(decided_ + begin), next_group(decided_ + end)))
      __atomic_store_n(&gave_up, true, __ATOMIC_RELAXED);
  });
  if (gave_up) return false;
  // By one thread, because every group's rows are spread over the same cache lines.
  const uint32_t* rows = rows_;
  const uint8_t* by_position = survives_;
  for (int64_t position = 0; position < count; ++position) survives[rows[position]] = by_position[position];
  return true;
}

// A counting sort. Ids that are too far apart for it are left to the other method.
template <class T>
bool PairwiseNms<T>::order_by_group() {
  const Strided<const int64_t, 1> groups = problem_.groups;
  const int64_t count = problem_.count;
  Lanes<int64_t> lows = broadcast(groups[0]), highs = lows;
  for (int64_t next = 0; next < count; next += kLanes<int64_t>) {
    const Lanes<int64_t> ids = load_first(groups.from(at_most(next, count - kLanes<int64_t>)), kLanes<int64_t>);
    lows = at_most(lows, ids);
    highs = at_least(highs, ids);
  }
  const int64_t lowest = lowest_lane(lows);
  const uint64_t spread = uint64_t(highest_lane(highs)) - uint64_t(lowest);
  if (spread >= uint64_t(4 * count) || int64_t(spread + 1) * kMostMeanGroupSize < count) return false;

  const int64_t counters = round_up(spread + 1, 16);
  const Buffer<uint32_t> buffer(counters);
  uint32_t *cursors = buffer, *rows = rows_, *group_ends = group_ends_;
  memset(cursors, 0, counters * sizeof(uint32_t));
  for (int64_t row = 0; row < count; ++row) ++cursors[groups[row] - lowest];
  int64_t squares = 0;
  uint32_t largest = 0;
  for (int64_t group = 0; group < counters; ++group) {
    squares += int64_t(cursors[group]) * cursors[group];
    largest = at_least(largest, cursors[group]);
  }
  if (largest > kMostGroupSize || squares > kMostMeanGroupSize * count) return false;
  counts_to_starts(cursors, counters);
  for (int64_t row = 0; row < count; ++row) rows[cursors[groups[row] - lowest]++] = row;
  for (int64_t group = 0, begin = 0; begin < count; begin = cursors[group++]) {
    // Always the same stores for a small group, as a loop's length could not be predicted. The next group overwrites.
    do {
      for (int lane = 0; lane < kGroupFill; lane += kWordLanes)
        store(group_ends + begin + lane, Words{} + cursors[group]);
    } while ((begin += kGroupFill) < cursors[group]);
  }
  return true;
}

// The first position from this one on at which a group starts.
template <class T>
int64_t PairwiseNms<T>::next_group(int64_t position) const {
  return position == 0 ? 0 : group_ends_[position - 1];
}

template <class T>
bool PairwiseNms<T>::decide(int64_t begin, int64_t end) {
  return PairFinder<T>(problem_, cells_per_unit_, begin, end - begin, rows_, group_ends_, survives_).decide();
}

template class PairwiseNms<float>;
template class PairwiseNms<double>;

}  // namespace fastdet::FASTDET_ISA
