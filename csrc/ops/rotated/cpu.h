// Tiles of rotated boxes.
#pragma once

#include "core/cpu/tiles.h"
#include "ops/rotated/geometry.h"
#include "ops/rotated/problem.h"

namespace fastdet::FASTDET_ISA {

using Doubles = Lanes<double>;
using Rectangles = rotated::Rectangle<Doubles>;
constexpr int kDoubles = kLanes<double>;

template <class T>
FASTDET_INLINE Vector<T, kDoubles> rounded_to(Doubles values) {
  return __builtin_convertvector(values, Vector<T, kDoubles>);
}

// The boxes `row_number(lane)`. With fewer than there are lanes, the last repeats.
template <class T, class RowNumber>
FASTDET_INLINE Rectangles load_rectangles(Strided<const T, 2> boxes, int64_t count, RowNumber row_number) {
  double columns[5][kDoubles];
  for (int lane = 0; lane < kDoubles; ++lane) {
    const Strided<const T, 1> row = boxes[row_number(at_most<int64_t>(lane, count - 1))];
    for (int column = 0; column < 5; ++column) columns[column][lane] = row[column];
  }
  return rotated::rectangle(load(columns[0]), load(columns[1]), load(columns[2]), load(columns[3]), load(columns[4]));
}

// The rectangle at `index(lane)`, for each lane, counted through an array of tiles.
template <class Index>
FASTDET_INLINE Rectangles gather_rectangles(const Rectangles* tiles, Index index) {
  const auto field = [&](int number) FASTDET_LAMBDA {
    return gather_column<double>([&](int lane) FASTDET_LAMBDA {
      const uint32_t position = index(lane);
      return reinterpret_cast<const double*>(tiles + position / kDoubles) + position % kDoubles + number * kDoubles;
    });
  };
  return {field(0), field(1), field(2), field(3), field(4), field(5)};
}

template <class V>
FASTDET_INLINE LaneSet lanes_touching(const Box<V>& a, const Box<V>& b) {
  return lanes_where(a.x1 <= b.x2) & lanes_where(b.x1 <= a.x2) & lanes_where(a.y1 <= b.y2) & lanes_where(b.y1 <= a.y2);
}

}  // namespace fastdet::FASTDET_ISA
