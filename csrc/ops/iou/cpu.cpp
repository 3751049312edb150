// The matrix. A block of boxes2 is transposed into tiles that fit the L1 cache, and each box of boxes1 is broadcast
// against them, so the inner loop only computes and stores.
#include "core/cpu/tiles.h"
#include "ops/iou/problem.h"

namespace fastdet::FASTDET_ISA {
namespace {

// 20 kB of tiles.
template <class T>
constexpr int64_t kBlockColumns = 4096 / sizeof(T);

template <class T>
struct SummarizedTile {
  BoxTile<T> boxes;
  Lanes<T> summaries;
};

template <IouKind Kind, class T>
void fill_block(Strided<const T, 2> boxes1, int64_t rows, Strided<const T, 2> boxes2, int64_t columns, T* iou_rows,
                int64_t stride, const IouEpsilons<T> epsilons) {
  constexpr int kStep = kLanes<T>;
  SummarizedTile<T> tiles[kBlockColumns<T> / kStep];
  for (int64_t column = 0; column < columns; column += kStep) {
    const BoxTile<T> tile = load_tile<Box>(boxes2, column, columns);
    tiles[column / kStep] = {tile, summarize<Kind>(tile)};
  }
  // A row's last vector may run on into rows that are written later.
  const int64_t overrunning_rows =
      stride == columns ? rows - divide_up(round_up(columns, kStep) - columns, columns) : 0;
  for (int64_t first = 0; first < rows; first += kStep) {
    const BoxTile<T> row_tile = load_tile<Box>(boxes1, first, rows);
    Box<T> copies[kStep];
    T summaries[kStep];
    const Box<T>* boxes = has_contiguous_boxes(boxes1) ? reinterpret_cast<const Box<T>*>(boxes1[first].data) : copies;
    if (boxes == copies) store_tile(copies, row_tile);
    store(summaries, summarize<Kind>(row_tile));
    for (int64_t row = first; row < at_most(first + kStep, rows); ++row) {
      const SummarizedTile<T> box{broadcast_box(boxes[row - first]), broadcast(summaries[row - first])};
      const auto entries = [&](const SummarizedTile<T>& tile) FASTDET_LAMBDA {
        return matrix_entry<Kind>(box.boxes, box.summaries, tile.boxes, tile.summaries, epsilons);
      };
      const int64_t whole = row < overrunning_rows ? columns : columns - (kStep - 1);
      T* output = iou_rows + row * stride;
      const SummarizedTile<T>* tile = tiles;
      int64_t column = 0;
      for (; column < whole; column += kStep, ++tile) store(output + column, entries(*tile));
      if (column < columns) store_first(output + column, entries(*tile), columns - column);
    }
  }
}

template <class T>
void solve(const BoxIou<T>& problem) {
  const int64_t rows = problem.rows, columns = problem.columns, blocks = divide_up(columns, kBlockColumns<T>);
  const int64_t width = blocks == 1 ? columns : round_up(divide_up(columns, blocks), kLanes<T>);
  runtime::prefer_huge_pages(problem.iou, problem.batch * rows * columns * sizeof(T));
  const int64_t row_cycles = (problem.kind == IouKind::kPlain ? 6 : 15) * divide_up(columns, kLanes<T>);
  parallel_for_runs(problem.batch, rows, row_cycles, [&](int64_t image, int64_t begin, int64_t end) {
    const int64_t row = image * rows + begin;
    for (int64_t column = 0; column < columns; column += width) {
      with_iou_kind(problem.kind, [&]<IouKind Kind>() {
        fill_block<Kind>(problem.boxes1[image].from(begin), end - begin, problem.boxes2[image].from(column),
                         at_most(width, columns - column), problem.iou + row * columns + column, columns,
                         problem.epsilons);
      });
    }
  });
}

}  // namespace

}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(BoxIou)
