// Both gradients in one pass over the upstream gradient. A block of boxes2 and its running sums stay in the L1 cache,
// and each box of boxes1 is broadcast against them, with its own sums in registers.
#include "core/cpu/tiles.h"
#include "core/cpu/wide_sum.h"
#include "ops/iou/problem.h"

namespace fastdet::FASTDET_ISA {
namespace {

// 30 kB of tiles, of which some kinds use less.
template <class T>
constexpr int64_t kBlockColumns = 2048 / sizeof(T);
constexpr int64_t kLeastPieceRows = 256;
constexpr int64_t kCyclesPerVector = 25;

// One row of a block of the upstream gradient, followed by zeros up to `padded`.
template <class T>
FASTDET_INLINE const T* read_upstream(Strided<const T, 1> row, int64_t columns, int64_t padded, T* copy) {
  if (row.strides[0] == 1 && columns == padded) return row.data;
  for (int64_t column = 0; column < padded; column += kLanes<T>) {
    const bool is_whole = column + kLanes<T> <= columns;
    store(copy + column, column >= columns                 ? Lanes<T>{}
                         : row.strides[0] == 0 && is_whole ? broadcast(row[0])
                                                           : load_first(row.from(column), columns - column));
  }
  return copy;
}

// Adds to the shares of the rows, and sets those of the columns.
template <IouKind Kind, class T>
void add_block(Strided<const T, 2> boxes1, int64_t rows, Strided<const T, 2> boxes2, int64_t columns,
               Strided<const T, 2> upstream, const IouEpsilons<T> epsilons, Box<T>* row_shares, Box<T>* column_shares) {
  using V = Lanes<T>;
  constexpr int kStep = kLanes<T>;
  const int64_t padded = round_up(columns, kWideLanes<T>), tiles = padded / kStep;
  MeasuredBox<V> others[kBlockColumns<T> / kStep];
  BoxPartials<V> by_others[kBlockColumns<T> / kStep];
  for (int64_t tile = 0; tile < tiles; ++tile) {
    others[tile] = measure_for_gradient<Kind>(load_tile<Box>(boxes2, at_most(tile * kStep, columns - 1), columns));
    by_others[tile] = BoxPartials<V>{};
  }

  for (int64_t row = 0; row < rows; ++row) {
    T copy[kBlockColumns<T>];
    const T* weights = read_upstream(upstream[row], columns, padded, copy);
    const Strided<const T, 1> ahead = upstream[at_most(row + 2, rows - 1)];
    const MeasuredBox<V> box = measure_for_gradient<Kind>(broadcast_box(row_as<Box, T>(boxes1[row])));
    BoxTile<T> parts[kWideParts];
    for (int part = 0; part < kWideParts; ++part) {
      BoxPartials<V> by_box = {};
      for (int64_t tile = part; tile < tiles; tile += kWideParts) {
        // Rows lie too far apart for the processor to guess the next.
        __builtin_prefetch(&ahead[at_most(tile * kStep, columns - 1)]);
        const auto [first, second] =
            IouPair<Kind, V>(box, others[tile], epsilons).partials(load(weights + tile * kStep));
        by_box = by_box + first;
        BoxPartials<V>& sums = by_others[tile];
        sums.edges = sums.edges + second.edges;
        sums.area += second.area;
        if constexpr (Kind == IouKind::kComplete) sums.angle += second.angle;
      }
      parts[part] = box_gradient<Kind>(box, by_box);
    }
    const auto total = [&](V BoxTile<T>::* edge) FASTDET_LAMBDA {
      return wide_sum([&](int part) FASTDET_LAMBDA { return parts[part].*edge; });
    };
    row_shares[row] = row_shares[row] + Box<T>{total(&BoxTile<T>::x1), total(&BoxTile<T>::y1), total(&BoxTile<T>::x2),
                                               total(&BoxTile<T>::y2)};
  }

  for (int64_t column = 0; column < columns; column += kStep) {
    Box<T> gradients[kStep];
    store_tile(gradients, box_gradient<Kind>(others[column / kStep], by_others[column / kStep]));
    memcpy(column_shares + column, gradients, at_most<int64_t>(columns - column, kStep) * sizeof(Box<T>));
  }
}

// `shares` is [batch, count, boxes].
template <class T>
void add_shares(const Box<T>* shares, int64_t batch, int64_t count, int64_t boxes, Box<T>* gradient) {
  parallel_for_runs(batch, boxes, count + 1, [&](int64_t image, int64_t begin, int64_t end) {
    Box<T>* sums = gradient + image * boxes;
    fill(sums + begin, end - begin, {});
    for (int64_t share = image * count; share < (image + 1) * count; ++share) {
      for (int64_t box = begin; box < end; ++box) sums[box] = sums[box] + shares[share * boxes + box];
    }
  });
}

template <class T>
void solve(const BoxIouBackward<T>& problem) {
  const int64_t batch = problem.batch, rows = problem.rows, columns = problem.columns;
  const Pieces pieces(rows, columns, kLeastPieceRows, kBlockColumns<T>);
  const Buffer<Box<T>> row_shares(batch * pieces.across * rows), column_shares(batch * pieces.down * columns);
  const int64_t vectors = at_most(pieces.height, rows) * divide_up(at_most(pieces.width, columns), kLanes<T>);
  parallel_for(batch * pieces.down * pieces.across, kCyclesPerVector * vectors, [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t band = piece / pieces.across, strip = piece % pieces.across, image = band / pieces.down;
      const int64_t top = band % pieces.down * pieces.height, height = at_most(pieces.height, rows - top);
      const int64_t right = at_most((strip + 1) * pieces.width, columns);
      Box<T>* own_rows = row_shares + (image * pieces.across + strip) * rows + top;
      fill(own_rows, height, {});
      for (int64_t left = strip * pieces.width; left < right; left += kBlockColumns<T>) {
        Strided<const T, 2> upstream = problem.upstream[image];
        upstream.data = &upstream[top][left];
        with_iou_kind(problem.kind, [&]<IouKind Kind>() {
          add_block<Kind>(problem.boxes1[image].from(top), height, problem.boxes2[image].from(left),
                          at_most(kBlockColumns<T>, right - left), upstream, problem.epsilons, own_rows,
                          column_shares + band * columns + left);
        });
      }
    }
  });
  add_shares<T>(row_shares, batch, pieces.across, rows, problem.gradient1);
  add_shares<T>(column_shares, batch, pieces.down, columns, problem.gradient2);
}

}  // namespace
}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(BoxIouBackward)
