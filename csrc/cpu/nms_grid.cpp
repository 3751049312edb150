// Suppression among many boxes. They are filed by their centres in the cells of a grid, and each winner strikes out
// the boxes that it suppresses in the cells within its reach. A box that has been struck out costs one bit test.
//
// If two boxes have an IoU above t, their centres are less than (1 - t) / 2t of either one's width apart, and likewise
// in height. So a box's reach depends on its own size alone, and a giant among tiny boxes slows nobody else. The grid
// is endless and wraps around a table, so outliers and far-apart crowds cost nothing either. Every box in reach gets
// the exact test, which makes testing too many harmless: cells may collide, and a vector may run past a cell's end.
#include "contenders.h"
#include "ordering.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kSampleSize = 32;
// Below this threshold the bound above is so loose that "the boxes touch" is better, which needs the largest size. The
// few boxes far larger than the sample's then go on a list that every winner tests.
constexpr double kLowThreshold = 0.1;
// Below this threshold or area, underflow can lift a computed IoU far above the true one, and the bound does not hold.
constexpr double kLeastThreshold = 1e-3, kLeastArea = 1e-25;
// Widens each reach beyond any rounding error.
constexpr double kMargin = 1e-4;
// Cell numbers are clamped to this, so that their differences fit 32 bits.
constexpr double kFarthestCell = 1 << 29;

// Boxes with no area, or an infinite one, have IoU 0 with everything.
template <class V>
FASTDET_INLINE auto can_overlap(V area) {
  return (area > 0) & (area - area == 0);
}

template <class T>
struct Axis {
  using Cells = Vector<int32_t, kLanes<T>>;
  T size_limit = kInfinity<T>;  // larger boxes go on the list
  T largest = 0;                // of the others
  T cells_per_unit = 1;

  // It never falls as the position rises, which is all that exactness needs.
  FASTDET_INLINE Cells cell(Lanes<T> position) const {
    const Lanes<T> farthest = broadcast(T(kFarthestCell));
    return __builtin_convertvector(at_most(farthest, at_least(-farthest, position * cells_per_unit)), Cells);
  }

  FASTDET_INLINE Lanes<T> reach(Lanes<T> size, Lanes<T> factor) const {
    return at_most((size + largest) * T(0.5 + kMargin), size * factor);
  }

  FASTDET_INLINE static Lanes<T> centre(Lanes<T> low, Lanes<T> high) { return low / 2 + high / 2; }

  FASTDET_INLINE void cells_in_reach(Lanes<T> low, Lanes<T> high, Lanes<T> factor, int32_t* first,
                                     int32_t* last) const {
    const Lanes<T> middle = centre(low, high);
    const Lanes<T> rounding = at_least(high, -low) * (4 * Format<T>::kEpsilon) + 4 * Format<T>::kSmallestNormal;
    const Lanes<T> distance = reach(high - low, factor) + rounding;
    store(first, cell(middle - distance));
    store(last, cell(middle + distance));
  }
};

template <class T>
class Grid {
 public:
  Grid(const Contenders<T>& contenders, T threshold)
      : contenders_(contenders),
        count_(contenders.size()),
        threshold_(threshold),
        factor_(threshold < kLeastThreshold ? kInfinity<T> : (1 / (threshold * (1 - kMargin)) - 1) / 2),
        cells_(uint32_t(1) << (63 - __builtin_clzll(count_ + 16))),
        row_stride_(uint32_t(cells_ * 0.6180339887) | 1),  // the golden ratio spreads rows evenly over the table
        starts_(cells_ + 16),
        places_(count_),
        boxes_(count_),
        struck_(count_ / 8) {
    choose_cells();
    file_boxes();
    memset(struck_, 0, count_ / 8 + 8);
  }

  int64_t suppress(int64_t limit, uint32_t* kept) {
    constexpr int kStep = kLanes<T>;
    int64_t count = 0;
    for (int64_t first = 0; first < count_; first += kStep) {
      LaneSet standing = 0;
      for (int lane = 0; lane < at_most<int64_t>(kStep, count_ - first); ++lane) {
        standing |= LaneSet(!is_struck(places_[first + lane])) << lane;
      }
      if (!standing) continue;
      const BoxTile<T> tile = contenders_.tile(contenders_.begin + first);
      const Lanes<T> areas = plain_area(tile);
      const Lanes<T> factor = areas < T(kLeastArea) ? broadcast(kInfinity<T>) : broadcast(factor_);
      const LaneSet active = lanes_where(can_overlap(areas));
      int32_t left[kStep], right[kStep], top[kStep], bottom[kStep];
      x_.cells_in_reach(tile.x1, tile.x2, factor, left, right);
      y_.cells_in_reach(tile.y1, tile.y2, factor, top, bottom);
      for (; standing; standing &= standing - 1) {
        const int lane = lowest_of(standing);
        if (is_struck(places_[first + lane])) continue;
        const int64_t index = contenders_.begin + first + lane;
        kept[count++] = contenders_.id(index);
        if (count == limit) return count;
        if (active >> lane & 1)
          strike_around(contenders_.box(index), {left[lane], top[lane], right[lane], bottom[lane]});
      }
    }
    return count;
  }

 private:
  // After the table come a cell for the list of large boxes, and one for boxes that overlap nothing.
  FASTDET_INLINE uint32_t large_cell() const { return cells_; }
  FASTDET_INLINE uint32_t inert_cell() const { return cells_ + 1; }

  void choose_cells() {
    Entry<OrderKey<T>> widths[kSampleSize], heights[kSampleSize], spare[kSampleSize];
    int size = 0;
    for (int64_t index = 0; index < count_ && size < kSampleSize; ++index) {
      const Box<T> box = contenders_.box(contenders_.begin + index);
      if (!can_overlap(plain_area(box))) continue;
      widths[size] = {order_key(box.x2 - box.x1), 0}, heights[size] = {order_key(box.y2 - box.y1), 0};
      ++size, index += count_ / kSampleSize;
    }
    if (size == 0) return;
    const auto choose = [&](Axis<T>& axis, Entry<OrderKey<T>>* sizes, T reaches_per_cell) {
      sort(sizes, spare, size);
      if (threshold_ < kLowThreshold) axis.size_limit = 4 * from_order_key<T>(sizes[size * 15 / 16].key);
      const T typical = from_order_key<T>(sizes[size * 3 / 4].key);
      const T cells_per_unit = 1 / (typical * at_most(factor_, T(1.5)) * reaches_per_cell);
      if (cells_per_unit > 0 && cells_per_unit < kInfinity<T>) axis.cells_per_unit = cells_per_unit;
    };
    // A row of cells is contiguous, so narrow cells are free, while each further row costs a vector or more.
    choose(x_, widths, 1);
    choose(y_, heights, kLanes<T> >= 8 ? 3 : 2);
  }

  void file_boxes() {
    using Cells = Vector<uint32_t, kLanes<T>>;
    Lanes<T> widest = {}, tallest = {};
    for (int64_t first = 0; first < count_; first += kLanes<T>) {
      const BoxTile<T> tile = contenders_.tile(contenders_.begin + first);
      const Lanes<T> width = tile.x2 - tile.x1, height = tile.y2 - tile.y1;
      const auto active = can_overlap(width * height) & (counting_from<Integer<T>>(0) < Integer<T>(count_ - first));
      const auto ordinary = active & (width <= x_.size_limit) & (height <= y_.size_limit);
      widest = ordinary ? at_least(widest, width) : widest, tallest = ordinary ? at_least(tallest, height) : tallest;
      const Cells row = Cells(y_.cell(y_.centre(tile.y1, tile.y2))),
                  column = Cells(x_.cell(x_.centre(tile.x1, tile.x2)));
      const Cells special = inert_cell() + __builtin_convertvector(active, Cells);
      store(places_ + first,
            __builtin_convertvector(ordinary, Cells) ? (row * row_stride_ + column) & (cells_ - 1) : special);
    }
    x_.largest = highest_lane(widest), y_.largest = highest_lane(tallest);

    // A counting sort, with the counts one entry up: advancing them leaves each cell's start in its own entry.
    uint32_t *ends = starts_ + 1, *places = places_;
    memset(starts_, 0, (cells_ + 17) * sizeof(uint32_t));
    const int64_t count = count_;
    for (int64_t index = 0; index < count; ++index) ++ends[places[index]];
    counts_to_starts(ends, cells_ + 16);
    for (int64_t index = 0; index < count; ++index) {
      boxes_[places[index] = ends[places[index]]++] = contenders_.box(contenders_.begin + index);
    }
    memset(boxes_ + count, 0, kLanes<T> * sizeof(Box<T>));
  }

  FASTDET_INLINE bool is_struck(uint32_t place) const { return struck_[place / 8] >> place % 8 & 1; }

  FASTDET_INLINE void strike_around(const Box<T>& winner, const Box<int32_t>& reach) {
    const BoxTile<T> box = broadcast_box(winner);
    const Lanes<T> box_area = plain_area(box), threshold = broadcast(threshold_);
    const Box<T>* boxes = boxes_;
    const uint32_t *starts = starts_, cells = cells_;
    uint8_t* struck = struck_;
    const auto strike = [&](uint32_t first_cell, uint32_t end_cell) FASTDET_LAMBDA {
      for (uint32_t place = starts[first_cell], end = starts[end_cell]; place < end; place += kLanes<T>) {
        const BoxTile<T> tile = load_tile(boxes + place);
        const LaneSet hits = lanes_where(overlap(box, box_area, tile, plain_area(tile)) > threshold);
        static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
        uint32_t bits;
        memcpy(&bits, struck + place / 8, sizeof bits);
        bits |= hits << place % 8;
        memcpy(struck + place / 8, &bits, sizeof bits);
      }
    };
    const int64_t rows = int64_t(reach.y2) - reach.y1 + 1, columns = int64_t(reach.x2) - reach.x1 + 1;
    if (rows * (columns + kLanes<T>) >= cells) return strike(0, inert_cell());
    uint32_t cell = uint32_t(reach.y1) * row_stride_ + reach.x1;
    for (int64_t row = 0; row < rows; ++row, cell += row_stride_) {
      const uint32_t first = cell & (cells - 1), end = first + columns;
      strike(first, at_most(end, cells));
      if (end > cells) strike(0, end - cells);
    }
    strike(large_cell(), inert_cell());
  }

  const Contenders<T>& contenders_;
  const int64_t count_;
  const T threshold_, factor_;
  const uint32_t cells_, row_stride_;
  Axis<T> x_, y_;
  Buffer<uint32_t> starts_;  // of each cell's boxes
  Buffer<uint32_t> places_;  // of each contender among the boxes
  Buffer<Box<T>> boxes_;     // by cell
  Buffer<uint8_t> struck_;   // a bit for each place
};

}  // namespace

template <class T>
int64_t suppress_on_grid(const Contenders<T>& contenders, T iou_threshold, int64_t limit, uint32_t* kept) {
  return Grid<T>(contenders, iou_threshold).suppress(limit, kept);
}

template int64_t suppress_on_grid(const Contenders<float>&, float, int64_t, uint32_t*);
template int64_t suppress_on_grid(const Contenders<double>&, double, int64_t, uint32_t*);

}  // namespace fastdet::FASTDET_ISA
