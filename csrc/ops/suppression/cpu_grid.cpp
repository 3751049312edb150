// Suppression among many boxes. They are filed by their centres in the cells of a grid, and each kept box marks
// the boxes that it suppresses in the cells within its reach (cpu_reach.h). A box that has been marked costs one bit
// test.
//
// Boxes of very different width or height are filed in separate layers, each with cells to suit, and a
// kept box skips the layers whose shapes it cannot suppress. A layer's grid is endless and wraps around a table, so
// outliers and far-apart crowds cost nothing. Every box in reach gets the exact test, which makes testing too many
// harmless: cells may collide, and a vector may run past a cell's end.
#include "core/cpu/ordering.h"
#include "ops/suppression/cpu_candidates.h"
#include "ops/suppression/cpu_reach.h"

namespace fastdet::FASTDET_ISA {
namespace {

// Along each axis, a level spans sizes within a factor of 16, and the middle one is centred on the typical size.
constexpr int kLevels = 5, kOctavesPerLevelLog2 = 2, kLayers = kLevels * kLevels;
constexpr int kSampleSize = 32;

template <class T>
using Cells = Vector<uint32_t, kLanes<T>>;

// One layer's sizes and cells in one direction.
template <class T>
struct Axis {
  // Of the sizes, then of the edges. They are by lane until `finish`.
  Lanes<T> least = broadcast(kInfinity<T>), most = {}, sum = {};
  Lanes<T> lowest = broadcast(kInfinity<T>), highest = broadcast(-kInfinity<T>);
  Lanes<T> sum_of_rounding = {};
  T cells_per_unit = 1;

  FASTDET_INLINE void add(Lanes<T> low, Lanes<T> high, Integers<T> members) {
    least = members ? at_most(least, high - low) : least;
    most = members ? at_least(most, high - low) : most;
    sum += members ? high - low : Lanes<T>{};
    sum_of_rounding += members ? rounding_at(low, high) : Lanes<T>{};
    lowest = members ? at_most(lowest, low) : lowest;
    highest = members ? at_least(highest, high) : highest;
  }

  // The mean size over the layer's extent.
  T share_of_extent(int64_t count) const {
    return lane_sum(sum) / count / (highest_lane(highest) - lowest_lane(lowest));
  }

  void finish(int64_t count, T cell_over_mean_size) {
    least = broadcast(lowest_lane(least));
    most = broadcast(highest_lane(most));
    // Far from the origin, a reach is mostly its allowance for rounding, and would span any number of smaller cells.
    const T inverse = count / at_least(lane_sum(sum) * cell_over_mean_size, lane_sum(sum_of_rounding));
    if (inverse > 0 && inverse < kInfinity<T>) cells_per_unit = inverse;
  }

  FASTDET_INLINE Cells<T> centre_cell(Lanes<T> low, Lanes<T> high) const {
    return __builtin_convertvector(cell_number<T>(centre(low, high) * cells_per_unit), Cells<T>);
  }

  FASTDET_INLINE void reach(Lanes<T> low, Lanes<T> high, Lanes<T> factor, uint32_t* first, uint32_t* count) const {
    const Lanes<T> size = high - low, distance = at_most((size + most) * T(0.5 + kMargin), size * factor);
    const CellRange<T> range = cells_in_reach<T>(low, high, distance, cells_per_unit);
    store(first, __builtin_convertvector(range.first, Cells<T>));
    store(count, __builtin_convertvector(range.further + 1, Cells<T>));
  }
};

template <class T>
struct Layer {
  Axis<T> x, y;
  int64_t count = 0;
  uint32_t first_cell = 0, cells = 0, row_stride = 0;  // cells is a power of 2
  // The cells in reach of each box of the present tile.
  uint32_t left[kLanes<T>], top[kLanes<T>], columns[kLanes<T>], rows[kLanes<T>];

  // An IoU is at most the share of either box that the other could cover.
  FASTDET_INLINE Lanes<T> iou_bound(Lanes<T> width, Lanes<T> height) const {
    const Lanes<T> one = broadcast(T(1));
    return at_most(at_most(x.most / width, one) * at_most(y.most / height, one),
                   at_most(width / x.least, one) * at_most(height / y.least, one));
  }
};

template <class T>
class Grid {
 public:
  Grid(const Candidates<T>& candidates, OverlapLimit<T> most)
      : candidates_(candidates),
        count_(candidates.size()),
        most_(most),
        safe_threshold_(most.over_smaller ? 0 : safe_threshold(most.threshold)),
        layers_(kLayers),
        starts_(count_ + 1),
        positions_(count_),
        boxes_(count_),
        suppressed_(count_ / 8) {
    find_layers();
    file_boxes(lay_out_cells());
    memset(suppressed_, 0, count_ / 8 + 8);
  }

  int64_t suppress(int64_t limit, uint32_t* kept) {
    int64_t count = 0;
    for (int64_t first = 0; first < count_; first += kStep) {
      const uint32_t* positions = positions_ + first;
      LaneSet alive = 0;
      for (int lane = 0; lane < at_most<int64_t>(kStep, count_ - first); ++lane) {
        alive |= LaneSet(!is_suppressed(positions[lane])) << lane;
      }
      if (!alive) continue;
      Integer<T> layer_sets[kStep];
      store(layer_sets, find_reach(tile_at(first)));
      for (; alive; alive &= alive - 1) {
        const int lane = lowest_of(alive);
        if (is_suppressed(positions[lane])) continue;
        const int64_t index = candidates_.begin + first + lane;
        kept[count++] = candidates_.id(index);
        if (count == limit) return count;
        for (uint32_t set = layer_sets[lane]; set; set &= set - 1) {
          suppress_around(candidates_.box(index), layers_[lowest_of(set)], lane);
        }
      }
    }
    return count;
  }

 private:
  static constexpr int kStep = kLanes<T>;

  FASTDET_INLINE BoxTile<T> tile_at(int64_t first) const { return candidates_.tile(candidates_.begin + first); }

  // Calls `visit(layer, members)` for each layer among the tile's boxes, which may be none.
  template <class Visit>
  FASTDET_INLINE void for_each_layer(const BoxTile<T>& tile, int64_t size, Visit visit) {
    const auto level = [](Lanes<T> sizes, Integer<T> typical) FASTDET_LAMBDA {
      // The difference of two floats' bits is about the logarithm of their ratio, here in halves of a level.
      constexpr int kShift = Format<T>::kFractionBits + kOctavesPerLevelLog2;
      const Integers<T> halves = (Integers<T>(Lanes<OrderKey<T>>(sizes) >> 1) - typical / 2) >> (kShift - 2);
      return at_most(at_least((halves + kLevels) >> 1, Integers<T>{}), Integers<T>{} + (kLevels - 1));
    };
    const auto active = can_overlap(plain_area(tile)) & (counting_from<Integer<T>>(0) < Integer<T>(size));
    const Integers<T> numbers =
        level(tile.x2 - tile.x1, typical_width_) * kLevels + level(tile.y2 - tile.y1, typical_height_);
    for (LaneSet left = lanes_where(active); left;) {
      const Integer<T> number = numbers[lowest_of(left)];
      const Integers<T> members = active & (numbers == number);
      visit(number, members);
      left &= ~lanes_where(members);
    }
  }

  void find_layers() {
    // A float's bits are about its logarithm, so their mean is about the geometric mean.
    const auto bits = [](T size) FASTDET_LAMBDA { return Integers<T>(broadcast(size))[0] / kSampleSize; };
    int sampled = 0;
    for (int64_t index = candidates_.begin; index < candidates_.end && sampled < kSampleSize; ++index) {
      const Box<T> box = candidates_.box(index);
      if (!can_overlap(plain_area(box))) continue;
      typical_width_ += bits(box.x2 - box.x1);
      typical_height_ += bits(box.y2 - box.y1);
      ++sampled;
    }
    if (sampled == 0) return;
    typical_width_ = typical_width_ / sampled * kSampleSize;
    typical_height_ = typical_height_ / sampled * kSampleSize;

    for (int64_t first = 0; first < count_; first += kStep) {
      const BoxTile<T> tile = tile_at(first);
      for_each_layer(tile, count_ - first, [&](int number, Integers<T> members) FASTDET_LAMBDA {
        Layer<T>& layer = layers_[number];
        if (!(layer_set_ >> number & 1)) {
          layer = {};
          layer_set_ |= 1 << number;
        }
        layer.x.add(tile.x1, tile.x2, members);
        layer.y.add(tile.y1, tile.y2, members);
        layer.count += size_of(lanes_where(members));
      });
    }
  }

  // Gives each layer one to two boxes a cell, and returns the number of cells.
  uint32_t lay_out_cells() {
    const T reach_over_size = at_most(reach_factor(safe_threshold_), T(1.5));
    uint32_t total = 0;
    for (uint32_t set = layer_set_; set; set &= set - 1) {
      Layer<T>& layer = layers_[lowest_of(set)];
      // A row of cells is contiguous, so narrow cells are free. Each further row costs a vector or more, and each
      // further box in a row a lane, so the more crowded the layer, the flatter the rows.
      const T crowding = layer.count * layer.x.share_of_extent(layer.count) * layer.y.share_of_extent(layer.count);
      const T best_height = square_root(kStep / crowding);
      layer.x.finish(layer.count, reach_over_size);
      layer.y.finish(layer.count, at_most(at_least(best_height, reach_over_size / 2), 4 * reach_over_size));
      layer.first_cell = total;
      layer.cells = uint32_t(1) << (63 - __builtin_clzll(layer.count));
      layer.row_stride = uint32_t(layer.cells * 0.6180339887) | 1;  // the golden ratio spreads rows evenly
      total += layer.cells;
    }
    return total;
  }

  // Boxes that can overlap nothing go in one more cell, which no kept box reaches.
  void file_boxes(uint32_t cells) {
    const int64_t count = count_, counters = round_up(cells + 1, 16);
    uint32_t *ends = starts_ + 1, *positions = positions_;
    for (int64_t first = 0; first < count; first += kStep) {
      const BoxTile<T> tile = tile_at(first);
      Cells<T> chosen = Cells<T>{} + cells;
      for_each_layer(tile, count - first, [&](int number, Integers<T> members) FASTDET_LAMBDA {
        const Layer<T>& layer = layers_[number];
        const Cells<T> row = layer.y.centre_cell(tile.y1, tile.y2);
        const Cells<T> column = layer.x.centre_cell(tile.x1, tile.x2);
        const Cells<T> cell = layer.first_cell + ((row * layer.row_stride + column) & (layer.cells - 1));
        chosen = __builtin_convertvector(members, Cells<T>) ? cell : chosen;
      });
      store(positions + first, chosen);
    }
    // A counting sort, with the counts one entry up: advancing them leaves each cell's start in its own entry.
    memset(starts_, 0, (counters + 1) * sizeof(uint32_t));
    for (int64_t index = 0; index < count; ++index) ++ends[positions[index]];
    counts_to_starts(ends, counters);
    Box<T>* boxes = boxes_;
    for (int64_t first = 0; first < count; first += kStep) {
      Box<T> rows[kStep];
      store_tile(rows, tile_at(first));
      for (int64_t index = first; index < at_most(first + kStep, count); ++index) {
        positions[index] = ends[positions[index]]++;
        boxes[positions[index]] = rows[index - first];
      }
    }
    memset(boxes + count, 0, kStep * sizeof(Box<T>));
  }

  // Notes each box's reach in the layers, and returns the set of layers that each has to visit.
  FASTDET_INLINE Integers<T> find_reach(const BoxTile<T>& tile) {
    const Lanes<T> areas = plain_area(tile);
    const Lanes<T> threshold = areas < T(kLeastArea) ? Lanes<T>{} : broadcast(safe_threshold_),
                   factor = reach_factor(threshold);
    Integers<T> sets = {};
    for (uint32_t set = layer_set_; set; set &= set - 1) {
      Layer<T>& layer = layers_[lowest_of(set)];
      const auto visits = can_overlap(areas) & (layer.iou_bound(tile.x2 - tile.x1, tile.y2 - tile.y1) >= threshold);
      if (!lanes_where(visits)) continue;
      layer.x.reach(tile.x1, tile.x2, factor, layer.left, layer.columns);
      layer.y.reach(tile.y1, tile.y2, factor, layer.top, layer.rows);
      sets |= visits & Integer<T>(set & -set);
    }
    return sets;
  }

  FASTDET_INLINE bool is_suppressed(uint32_t position) const { return suppressed_[position / 8] >> position % 8 & 1; }

  FASTDET_INLINE void suppress_around(const Box<T>& kept, const Layer<T>& layer, int lane) {
    const BoxTile<T> box = broadcast_box(kept);
    const Lanes<T> box_area = plain_area(box), threshold = broadcast(most_.threshold);
    const bool over_smaller = most_.over_smaller;
    const Box<T>* boxes = boxes_;
    const uint32_t *starts = starts_ + layer.first_cell, cells = layer.cells, row_stride = layer.row_stride;
    uint8_t* suppressed = suppressed_;
    const auto test_cells = [&](uint32_t first_cell, uint32_t end_cell) FASTDET_LAMBDA {
      for (uint32_t position = starts[first_cell], end = starts[end_cell]; position < end; position += kStep) {
        const BoxTile<T> tile = load_tile(boxes + position);
        const LaneSet hits =
            lanes_where(signed_overlap(box, box_area, tile, plain_area(tile), over_smaller) > threshold);
        static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
        uint32_t bits;
        memcpy(&bits, suppressed + position / 8, sizeof bits);
        bits |= hits << position % 8;
        memcpy(suppressed + position / 8, &bits, sizeof bits);
      }
    };
    const uint32_t rows = layer.rows[lane], columns = layer.columns[lane];
    if (uint64_t(rows) * (columns + kStep) >= cells) return test_cells(0, cells);
    uint32_t cell = layer.top[lane] * row_stride + layer.left[lane];
    for (uint32_t row = 0; row < rows; ++row, cell += row_stride) {
      const uint32_t first = cell & (cells - 1), end = first + columns;
      test_cells(first, at_most(end, cells));
      if (end > cells) test_cells(0, end - cells);
    }
  }

  const Candidates<T>& candidates_;
  const int64_t count_;
  const OverlapLimit<T> most_;
  const T safe_threshold_;                             // an IoU that every suppressed box reaches
  Integer<T> typical_width_ = 0, typical_height_ = 0;  // as bits
  uint32_t layer_set_ = 0;                             // the layers that have boxes
  Buffer<Layer<T>> layers_;
  Buffer<uint32_t> starts_;     // of each cell's boxes
  Buffer<uint32_t> positions_;  // of each candidate among the boxes
  Buffer<Box<T>> boxes_;        // by cell
  Buffer<uint8_t> suppressed_;  // a bit for each position
};

}  // namespace

template <class T>
int64_t suppress_on_grid(const Candidates<T>& candidates, OverlapLimit<T> most, int64_t limit, uint32_t* kept) {
  return Grid<T>(candidates, most).suppress(limit, kept);
}

template int64_t suppress_on_grid(const Candidates<float>&, OverlapLimit<float>, int64_t, uint32_t*);
template int64_t suppress_on_grid(const Candidates<double>&, OverlapLimit<double>, int64_t, uint32_t*);

}  // namespace fastdet::FASTDET_ISA
