// Tensors hold one box, or one prior's logits, per row. A tile is as many rows as a vector has lanes, transposed so
// that each vector holds one column. Kernels then work on all its rows at once, with no sums or shuffles across lanes.
#pragma once

#include "vector_math.h"

namespace fastdet::FASTDET_ISA {

template <class T>
using BoxTile = Box<Lanes<T>>;
template <class T>
using CentredTile = Centred<Lanes<T>>;

// Within each group of `Span` lanes: the even or odd lanes of a, then those of b.
template <int Span, int Odd, class V>
FASTDET_INLINE V unzip(V a, V b) {
  return shuffle<[](int lane) {
    const int pick = lane % Span * 2 + Odd;
    return lane / Span * Span + pick % Span + pick / Span * kLanes<ElementOf<V>>;
  }>(a, b);
}

// The reverse: the lanes of the low or high halves of a's and b's groups, alternating.
template <int Span, int High, class V>
FASTDET_INLINE V zip(V a, V b) {
  return shuffle<[](int lane) {
    return lane / Span * Span + (High * Span + lane % Span) / 2 + lane % 2 * kLanes<ElementOf<V>>;
  }>(a, b);
}

// With a and b cut into blocks of `Width` lanes: their even or odd blocks, alternating.
template <int Width, int Odd, class V>
FASTDET_INLINE V weave(V a, V b) {
  return shuffle<[](int lane) {
    const int start = lane & Width ? kLanes<ElementOf<V>> : 0;
    return start + (lane & ~Width) + Odd * Width;
  }>(a, b);
}

// Transposes four doubles by four in eight instructions, half as many as zipping takes with AVX2.
template <class V>
FASTDET_INLINE Box<V> transposed(V a, V b, V c, V d) {
  const V even_ab = weave<1, 0>(a, b), odd_ab = weave<1, 1>(a, b);
  const V even_cd = weave<1, 0>(c, d), odd_cd = weave<1, 1>(c, d);
  return {weave<2, 0>(even_ab, even_cd), weave<2, 0>(odd_ab, odd_cd), weave<2, 1>(even_ab, even_cd),
          weave<2, 1>(odd_ab, odd_cd)};
}

template <class T>
constexpr bool kIsFourDoubles = sizeof(T) == 8 && kLanes<T> == 4;

template <class Tile, int Span, class V>
FASTDET_INLINE Tile columns_from(V a, V b, V c, V d) {
  if constexpr (kIsFourDoubles<ElementOf<V>>) {
    const auto [first, second, third, fourth] = transposed(a, b, c, d);
    return {first, second, third, fourth};
  }
  const V even_ab = unzip<Span, 0>(a, b), odd_ab = unzip<Span, 1>(a, b);
  const V even_cd = unzip<Span, 0>(c, d), odd_cd = unzip<Span, 1>(c, d);
  return {unzip<Span, 0>(even_ab, even_cd), unzip<Span, 0>(odd_ab, odd_cd), unzip<Span, 1>(even_ab, even_cd),
          unzip<Span, 1>(odd_ab, odd_cd)};
}

// The cheapest span, for work in which it does not matter which lane a row lands in.
template <class T>
constexpr int kAnyOrder = sizeof(T) == 4 ? 4 : kLanes<T>;

// A tile from consecutive Box or Centred rows.
template <int Span = 0, template <class> class Row, class T>
FASTDET_INLINE Row<Lanes<T>> load_tile(const Row<T>* rows) {
  const T* values = reinterpret_cast<const T*>(rows);
  constexpr int kStep = kLanes<T>;
  return columns_from<Row<Lanes<T>>, Span ? Span : kStep>(load(values), load(values + kStep), load(values + 2 * kStep),
                                                          load(values + 3 * kStep));
}

// The same from at most `count` rows, and zeros.
template <int Span = 0, template <class> class Row, class T>
FASTDET_INLINE Row<Lanes<T>> load_tile(const Row<T>* rows, int64_t count) {
  if (count >= kLanes<T>) return load_tile<Span>(rows);
  Row<T> padded[kLanes<T>] = {};
  memcpy(padded, rows, count * sizeof *rows);
  return load_tile<Span>(padded);
}

template <int Span = 0, template <class> class Row, class T>
FASTDET_INLINE void store_tile(Row<T>* rows, const Row<Lanes<T>>& tile) {
  constexpr int kStep = kLanes<T>, kSpan = Span ? Span : kStep;
  const auto& [a, b, c, d] = tile;
  if constexpr (kIsFourDoubles<T>) {
    const BoxTile<T> whole_rows = transposed(a, b, c, d);
    memcpy(static_cast<void*>(rows), &whole_rows, sizeof whole_rows);
    return;
  }
  const Lanes<T> low_ac = zip<kSpan, 0>(a, c), high_ac = zip<kSpan, 1>(a, c);
  const Lanes<T> low_bd = zip<kSpan, 0>(b, d), high_bd = zip<kSpan, 1>(b, d);
  T* values = reinterpret_cast<T*>(rows);
  store(values, zip<kSpan, 0>(low_ac, low_bd));
  store(values + kStep, zip<kSpan, 1>(low_ac, low_bd));
  store(values + 2 * kStep, zip<kSpan, 0>(high_ac, high_bd));
  store(values + 3 * kStep, zip<kSpan, 1>(high_ac, high_bd));
}

// The one value of the storage type at `address(lane)`, for each lane.
template <class T, class Address>
FASTDET_INLINE Lanes<T> gather_column(Address address) {
  using S = std::remove_cvref_t<decltype(*address(0))>;
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) FASTDET_LAMBDA {
    if constexpr (std::is_same_v<S, T>) {
      return Lanes<T>{*address(Lane)...};
    } else {
      return from_half_bits<S>(Integers<T>{address(Lane)->x...});
    }
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// A tile from the four values of the storage type at `address(lane)`, for each lane.
template <template <class> class Row, class T, class Address>
FASTDET_INLINE Row<Lanes<T>> gather_tile(Address address) {
  using S = std::remove_cvref_t<decltype(*address(0))>;
  const auto part = [&](int index) FASTDET_LAMBDA {
    if constexpr (kIsFourDoubles<S>) {
      return load(address(index));
    } else if constexpr (std::is_same_v<S, double>) {
      return gather_column<T>([&](int lane) FASTDET_LAMBDA { return address(lane) + index; });
    } else if constexpr (std::is_same_v<S, float>) {
      return join_quads([&](int quad) FASTDET_LAMBDA { return load<float, 4>(address(4 * quad + index)); });
    } else {
      uint64_t quads[kLanes<T> / 4];
      for (int quad = 0; quad < kLanes<T> / 4; ++quad) memcpy(&quads[quad], address(4 * quad + index), 8);
      using Halves = Vector<uint16_t, kLanes<T>>;
      return [&]<int... Quad>(std::integer_sequence<int, Quad...>) FASTDET_LAMBDA {
        return from_half_bits<S>(widen<T, uint16_t>(Halves(Vector<uint64_t, kLanes<T> / 4>{quads[Quad]...})));
      }(std::make_integer_sequence<int, kLanes<T> / 4>{});
    }
  };
  if constexpr (std::is_same_v<S, double> && !kIsFourDoubles<S>) {
    return {part(0), part(1), part(2), part(3)};
  } else {
    return columns_from<Row<Lanes<T>>, 4>(part(0), part(1), part(2), part(3));
  }
}

// The rows of a matrix that make up a tile. With fewer rows than lanes, the last row repeats.
template <class T, class S>
class TileRows {
 public:
  template <class RowNumber>
  FASTDET_INLINE TileRows(const S* matrix, int64_t stride, int64_t count, RowNumber row_number) {
    if (count >= kLanes<T>) {
      for (int lane = 0; lane < kLanes<T>; ++lane) rows_[lane] = matrix + stride * row_number(lane);
    } else {
      for (int lane = 0; lane < kLanes<T>; ++lane)
        rows_[lane] = matrix + stride * row_number(at_most<int64_t>(lane, count - 1));
    }
  }

  FASTDET_INLINE Lanes<T> column(int64_t index) const {
    return gather_column<T>([&](int lane) FASTDET_LAMBDA { return rows_[lane] + index; });
  }

  template <template <class> class Row>
  FASTDET_INLINE Row<Lanes<T>> four_columns(int64_t first = 0) const {
    return gather_tile<Row, T>([&](int lane) FASTDET_LAMBDA { return rows_[lane] + first; });
  }

  // Transposes the first `count` columns into `columns`.
  void read(int64_t count, Lanes<T>* columns) const {
    if (count < 4) {
      for (int64_t index = 0; index < count; ++index) columns[index] = column(index);
      return;
    }
    for (int64_t next = 0; next < count; next += 4) {
      const int64_t first = at_most(next, count - 4);
      const auto [a, b, c, d] = four_columns<Box>(first);
      columns[first] = a;
      columns[first + 1] = b;
      columns[first + 2] = c;
      columns[first + 3] = d;
    }
  }

  // Each row's highest value in the columns from `begin` to `end`, ignoring NaN. Reads memory in order if it can.
  FASTDET_INLINE Lanes<T> highest(int64_t begin, int64_t end) const {
    Lanes<T> best = broadcast(-kInfinity<T>);
    if (end > 2 * kLanes<T> + begin) return highest_of_long_rows<true>(begin, end - kLanes<T>);
    if (end >= kLanes<T> + begin) return highest_of_long_rows<false>(begin, end - kLanes<T>);
    if (end < 4 + begin) {
      for (int64_t index = begin; index < end; ++index) best = at_least(best, column(index));
      return best;
    }
    for (int64_t next = begin; next < end; next += 4) {
      const auto [a, b, c, d] = four_columns<Box>(at_most(next, end - 4));
      best = at_least(at_least(at_least(at_least(best, a), b), c), d);
    }
    return best;
  }

 private:
  // Each row's vectors from `first` to `last` become one. Then pairs of rows merge, each keeping half of its lanes.
  template <bool HasMiddle, int Width = 1, int Row = 0>
  FASTDET_INLINE Lanes<T> highest_of_long_rows(int64_t first, int64_t last) const {
    if constexpr (Width == kLanes<T>) {
      const S* row = rows_[Row];
      Lanes<T> best = at_least(broadcast(-kInfinity<T>), load_as<T>(row + first));
      for (int64_t index = first + Width; HasMiddle && index < last; index += Width) {
        best = at_least(best, load_as<T>(row + index));
      }
      return at_least(best, load_as<T>(row + last));
    } else {
      const Lanes<T> a = highest_of_long_rows<HasMiddle, 2 * Width, Row>(first, last);
      const Lanes<T> b = highest_of_long_rows<HasMiddle, 2 * Width, Row + Width>(first, last);
      return at_least(weave<Width, 0>(a, b), weave<Width, 1>(a, b));
    }
  }

  const S* rows_[kLanes<T>];
};

template <class T, class S>
FASTDET_INLINE TileRows<T, S> consecutive_rows(const S* matrix, int64_t stride, int64_t first, int64_t end) {
  return {matrix, stride, end - first, [&](int64_t lane) FASTDET_LAMBDA { return first + lane; }};
}

template <class T, class S, class Index>
FASTDET_INLINE TileRows<T, S> listed_rows(const S* matrix, int64_t stride, const Index* list, int64_t count) {
  return {matrix, stride, count, [&](int64_t lane) FASTDET_LAMBDA { return int64_t(list[lane]); }};
}

template <template <class> class Row, class T, class Index>
FASTDET_INLINE Row<Lanes<T>> listed_tile(const Row<T>* rows, const Index* list, int64_t count) {
  return listed_rows<T>(reinterpret_cast<const T*>(rows), 4, list, count).template four_columns<Row>();
}

template <class T>
FASTDET_INLINE BoxTile<T> broadcast_box(const Box<T>& box) {
  return {broadcast(box.x1), broadcast(box.y1), broadcast(box.x2), broadcast(box.y2)};
}

// The IoU wherever that is above 0, and otherwise at most 0, or NaN: box_math.h's `iou` without the guards that a
// comparison with a threshold makes needless.
template <class V>
FASTDET_INLINE V overlap(const Box<V>& a, V area_a, const Box<V>& b, V area_b) {
  const V width = at_least(at_most(a.x2, b.x2) - at_least(a.x1, b.x1), V{});
  const V shared = width * (at_most(a.y2, b.y2) - at_least(a.y1, b.y1));
  return shared / ((area_a + area_b) - shared);
}

// A tile of boxes with their areas.
template <class T>
struct MeasuredTile {
  BoxTile<T> boxes;
  Lanes<T> areas;

  FASTDET_INLINE Lanes<T> iou_with(const MeasuredTile& other) const {
    return at_least(Lanes<T>{}, overlap(boxes, areas, other.boxes, other.areas));
  }
};

// The terms of a softmax over a tile's columns: each row's highest logit, and the sum of exp(logit - highest).
template <class T>
struct Softmax {
  Lanes<T> highest, sum;

  FASTDET_INLINE Lanes<T> cross_entropy(Lanes<T> logits) const { return logarithm(sum) - (logits - highest); }
};

template <class V>
FASTDET_INLINE V highest_column(const V* columns, int64_t count) {
  V even = columns[0], odd = columns[count - 1];  // two chains halve the wait
  for (int64_t index = 1; index + 1 < count; index += 2) {
    odd = at_least(odd, columns[index]);
    even = at_least(even, columns[index + 1]);
  }
  return at_least(even, odd);
}

// Replaces the logits in `columns` with exp(logit - highest).
template <class T>
FASTDET_INLINE Softmax<T> exponentiate(Lanes<T>* columns, int64_t count) {
  Softmax<T> softmax{highest_column(columns, count), {}};
  for (int64_t index = 0; index < count; ++index) {
    softmax.sum += columns[index] = exponential(columns[index] - softmax.highest);
  }
  return softmax;
}

}  // namespace fastdet::FASTDET_ISA
