// Tensors hold one box, or one prior's logits, per row. A tile is as many rows as a vector has lanes, transposed so
// that each vector holds one column. Kernels then work on all its rows at once, with no sums or shuffles across lanes.
//
//   rows in memory    x1 y1 x2 y2    a tile of them    x1 x1 x1 x1
//                     x1 y1 x2 y2                      y1 y1 y1 y1
//                     x1 y1 x2 y2                      x2 x2 x2 x2
//                     x1 y1 x2 y2                      y2 y2 y2 y2
//
// The functions that take a Strided view accept any strides. A channels-first matrix is already transposed.
#pragma once

#include "core/cpu/shuffles.h"
#include "core/cpu/vector_math.h"

namespace fastdet::FASTDET_ISA {

template <class T>
using BoxTile = Box<Lanes<T>>;
template <class T>
using CentredTile = Centred<Lanes<T>>;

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

// From four vectors of whole rows. Unzipping twice separates every fourth lane:
//
//   x y w h x y w h ...  ->  even: x w x w ...  ->  x x ... and w w ...
//                            odd:  y h y h ...  ->  y y ... and h h ...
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

// A tile from the four values of the storage type at `address(lane)`, for each lane. Vector i is loaded
// with rows i, i + 4, i + 8, ..., so that transposing within groups of four lanes leaves the rows in order.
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
  FASTDET_INLINE TileRows(Strided<const S, 2> matrix, int64_t count, RowNumber row_number) : step_(matrix.strides[1]) {
    if (count >= kLanes<T>) {
      for (int lane = 0; lane < kLanes<T>; ++lane) rows_[lane] = matrix[row_number(lane)].data;
    } else {
      for (int lane = 0; lane < kLanes<T>; ++lane)
        rows_[lane] = matrix[row_number(at_most<int64_t>(lane, count - 1))].data;
    }
  }

  FASTDET_INLINE Lanes<T> column(int64_t index) const {
    return gather_column<T>([&](int lane) FASTDET_LAMBDA { return rows_[lane] + index * step_; });
  }

  // The first four columns, as a Box or a Centred.
  template <template <class> class Row>
  FASTDET_INLINE Row<Lanes<T>> tile() const {
    if (step_ == 1) return four_columns<Row>(0);
    Lanes<T> columns[4];
    read_by_column(*this, 4, columns);
    return {columns[0], columns[1], columns[2], columns[3]};
  }

  // Transposes the first `count` columns into `columns`.
  void read(int64_t count, Lanes<T>* columns) const {
    if (step_ != 1) return read_by_column(*this, count, columns);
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
    if (end < 4 + begin || step_ != 1) {
      for (int64_t index = begin; index < end; ++index) best = at_least(best, column(index));
      return best;
    }
    if (end > 2 * kLanes<T> + begin) return highest_of_long_rows<true>(begin, end - kLanes<T>);
    if (end >= kLanes<T> + begin) return highest_of_long_rows<false>(begin, end - kLanes<T>);
    for (int64_t next = begin; next < end; next += 4) {
      const auto [a, b, c, d] = four_columns<Box>(at_most(next, end - 4));
      best = at_least(at_least(at_least(at_least(best, a), b), c), d);
    }
    return best;
  }

 private:
  template <template <class> class Row>
  FASTDET_INLINE Row<Lanes<T>> four_columns(int64_t first) const {
    return gather_tile<Row, T>([&](int lane) FASTDET_LAMBDA { return rows_[lane] + first; });
  }

  // It takes a copy, so that the caller's addresses can stay in registers on the other path.
  __attribute__((noinline)) static void read_by_column(TileRows rows, int64_t count, Lanes<T>* columns) {
    bool are_adjacent = true;
    for (int lane = 1; lane < kLanes<T>; ++lane) are_adjacent &= rows.rows_[lane] == rows.rows_[lane - 1] + 1;
    for (int64_t index = 0; index < count; ++index) {
      columns[index] = are_adjacent ? load_as<T>(rows.rows_[0] + index * rows.step_) : rows.column(index);
    }
  }

  // Each row's vectors from `first` to `last` become one. Then pairs of rows merge, each keeping half of its lanes:
  //
  //   a a a a   c c c c
  //                       ->  a a c c   b b d d  ->  a b c d
  //   b b b b   d d d d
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
  int64_t step_;  // from one column to the next
};

template <class T, class S>
FASTDET_INLINE TileRows<T, S> consecutive_rows(Strided<const S, 2> matrix, int64_t first, int64_t end) {
  return {matrix, end - first, [&](int64_t lane) FASTDET_LAMBDA { return first + lane; }};
}

template <class T, class S, class Index>
FASTDET_INLINE TileRows<T, S> listed_rows(Strided<const S, 2> matrix, const Index* list, int64_t count) {
  return {matrix, count, [&](int64_t lane) FASTDET_LAMBDA { return int64_t(list[lane]); }};
}

// Whether each column of the tile from row `first` on is one plain load.
template <class T, class S>
FASTDET_INLINE bool has_whole_columns(Strided<const S, 2> matrix, int64_t first, int64_t end) {
  return matrix.strides[0] == 1 && end - first >= kLanes<T>;
}

template <class S>
FASTDET_INLINE bool has_contiguous_boxes(Strided<const S, 2> boxes) {
  return boxes.strides[0] == 4 && boxes.strides[1] == 1;
}

// Out of line, because it is the rare way to load a tile.
template <template <class> class Row, class T>
__attribute__((noinline)) Row<Lanes<T>> gather_rows(Strided<const T, 2> rows, int64_t first, int64_t end) {
  return consecutive_rows<T>(rows, first, end).template tile<Row>();
}

// A tile of a matrix with four columns, from row `first` on. Row `end - 1` fills the lanes past it.
template <template <class> class Row, class T>
FASTDET_INLINE Row<Lanes<T>> load_tile(Strided<const T, 2> rows, int64_t first, int64_t end) {
  const Strided<const T, 1> row = rows[first];
  if (has_contiguous_boxes(rows) && end - first >= kLanes<T>)
    return load_tile(reinterpret_cast<const Row<T>*>(row.data));
  if (has_whole_columns<T>(rows, first, end)) return {load(&row[0]), load(&row[1]), load(&row[2]), load(&row[3])};
  if (rows.strides[1] == 1 && end - first >= kLanes<T>) {
    return gather_tile<Row, T>([&](int lane) FASTDET_LAMBDA { return row.data + lane * rows.strides[0]; });
  }
  return gather_rows<Row>(rows, first, end);
}

// The same for any number of columns, in the storage type.
template <class T, class S>
FASTDET_INLINE void read_tile(Strided<const S, 2> matrix, int64_t first, int64_t end, int64_t count,
                              Lanes<T>* columns) {
  if constexpr (std::is_same_v<T, S>) {
    if (count == 4) return void(*reinterpret_cast<BoxTile<T>*>(columns) = load_tile<Box>(matrix, first, end));
  }
  // Short contiguous rows are read as rows of four, which run on into the next.
  if (count < 4 && count > 0 && matrix.strides[0] == count && matrix.strides[1] == 1 && end - first >= kLanes<T> + 3) {
    const S* values = matrix[first].data;
    const BoxTile<T> tile = gather_tile<Box, T>([&](int lane) FASTDET_LAMBDA { return values + lane * count; });
    columns[0] = tile.x1;
    if (count > 1) columns[1] = tile.y1;
    if (count > 2) columns[2] = tile.x2;
    return;
  }
  if (!has_whole_columns<T>(matrix, first, end)) return consecutive_rows<T>(matrix, first, end).read(count, columns);
  for (int64_t column = 0; column < count; ++column) columns[column] = load_as<T>(&matrix[first][column]);
}

// simd.h's `load_first` for any stride.
template <class T, int Count = kLanes<T>>
FASTDET_INLINE Vector<T, Count> load_first(Strided<const T, 1> values, int64_t count) {
  if (values.strides[0] == 1) return load_first<T, Count>(values.data, count);
  if (count >= Count) {
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>)
               FASTDET_LAMBDA { return Vector<T, Count>{values[Lane]...}; }(std::make_integer_sequence<int, Count>{});
  }
  T padded[Count] = {};
  for (int lane = 0; lane < count; ++lane) padded[lane] = values[lane];
  return load<T, Count>(padded);
}

template <class T>
FASTDET_INLINE BoxTile<T> broadcast_box(const Box<T>& box) {
  return {broadcast(box.x1), broadcast(box.y1), broadcast(box.x2), broadcast(box.y2)};
}

// A tile of boxes with their areas.
template <class T>
struct MeasuredTile {
  BoxTile<T> boxes;
  Lanes<T> areas;

  FASTDET_INLINE Lanes<T> iou_with(const MeasuredTile& other) const {
    return iou(boxes, areas, other.boxes, other.areas);
  }
};

}  // namespace fastdet::FASTDET_ISA
