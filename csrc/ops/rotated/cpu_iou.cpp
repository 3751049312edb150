// Rotated box_iou. Upright hulls in float rule out most pairs, a vector at a time. The others are queued, so that
// every lane of the exact IoU does useful work.
#include "ops/rotated/cpu.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kBlockRows = 64, kBlockColumns = 512;
constexpr int kHulls = kLanes<float>;
// A queued pair is one number, with the row above the column's bits.
constexpr int kColumnBits = 16;

// Some consecutive boxes, ready for many pairs.
template <int Capacity>
struct Block {
  template <class T>
  void read(Strided<const T, 2> boxes, int64_t count) {
    size = at_most<int64_t>(count, Capacity);
    for (int first = 0; first < size; first += kDoubles) {
      const Rectangles tile = load_rectangles(boxes.from(first), size - first, [](int64_t lane) { return lane; });
      const Box<Doubles> hull = rotated::hull(tile);
      tiles[first / kDoubles] = tile;
      store(x1 + first, rounded_to<float>(hull.x1));
      store(y1 + first, rounded_to<float>(hull.y1));
      store(x2 + first, rounded_to<float>(hull.x2));
      store(y2 + first, rounded_to<float>(hull.y2));
    }
    // The rest of the last vector of hulls is read, though never used.
    for (int index = round_up(size, kDoubles); index < round_up(size, kHulls); ++index) {
      x1[index] = y1[index] = x2[index] = y2[index] = 0;
    }
  }

  Rectangles tiles[Capacity / kDoubles];
  float x1[Capacity], y1[Capacity], x2[Capacity], y2[Capacity];
  int size;
};

using Rows = Block<kBlockRows>;
using Columns = Block<kBlockColumns>;

// Appends the row's pairs whose hulls touch, and returns the queue's new length.
FASTDET_INLINE int screen(const Rows& rows, int row, const Columns& columns, uint32_t* queue, int length) {
  const BoxTile<float> hull = broadcast_box(Box<float>{rows.x1[row], rows.y1[row], rows.x2[row], rows.y2[row]});
  Lanes<uint32_t> pairs = counting_from<uint32_t>(row << kColumnBits);
  for (int first = 0, size = columns.size; first < size; first += kHulls, pairs += kHulls) {
    const BoxTile<float> others{load(columns.x1 + first), load(columns.y1 + first), load(columns.x2 + first),
                                load(columns.y2 + first)};
    const LaneSet near = lanes_touching(hull, others) & first_lanes<float>(size - first);
    store_packed(queue + length, pairs, near);
    length += size_of(near);
  }
  return length;
}

template <class T>
void fill_block(const Rows& rows, const Columns& columns, T* iou, int64_t stride) {
  uint32_t queue[2 * kBlockColumns + kHulls];
  for (int row = 0; row < rows.size;) {
    int length = 0;
    for (; row < rows.size && length < kBlockColumns; ++row) {
      memset(iou + row * stride, 0, columns.size * sizeof(T));
      length = screen(rows, row, columns, queue, length);
    }
    if (length) fill(queue + length, kDoubles, queue[length - 1]);
    for (const uint32_t* pairs = queue; pairs < queue + length; pairs += kDoubles) {
      const auto row_of = [=](int lane) FASTDET_LAMBDA { return pairs[lane] >> kColumnBits; };
      const auto column_of = [=](int lane) FASTDET_LAMBDA { return pairs[lane] % (1 << kColumnBits); };
      const rotated::Pair<Doubles> pair(gather_rectangles(rows.tiles, row_of),
                                        gather_rectangles(columns.tiles, column_of));
      const auto values = rounded_to<T>(pair.iou());
      for (int lane = 0; lane < kDoubles; ++lane) iou[row_of(lane) * stride + column_of(lane)] = values[lane];
    }
  }
}

template <class T>
void solve(const RotatedIou<T>& problem) {
  constexpr int kCyclesPerPair = 4, kCyclesPerRow = 40;
  const int64_t rows = problem.rows, columns = problem.columns, column_blocks = divide_up(columns, kBlockColumns);
  runtime::prefer_huge_pages(problem.iou, problem.batch * rows * columns * sizeof(T));
  // Threads split the longer side, so that few boxes are read twice.
  const bool splits_rows = rows >= column_blocks * kBlockRows;
  const int64_t row_cycles = kCyclesPerRow + kCyclesPerPair * columns;
  const int64_t block_cycles = (kCyclesPerRow + kCyclesPerPair * rows) * at_most<int64_t>(columns, kBlockColumns);
  const auto fill_part = [&](int64_t image, int64_t begin, int64_t end) {
    const int64_t top = splits_rows ? begin : 0, bottom = splits_rows ? end : rows;
    Rows row_block;
    Columns column_block;
    for (int64_t block = splits_rows ? 0 : begin; block < (splits_rows ? column_blocks : end); ++block) {
      const int64_t left = block * kBlockColumns;
      column_block.read(problem.boxes2[image].from(left), columns - left);
      for (int64_t row = top; row < bottom; row += kBlockRows) {
        row_block.read(problem.boxes1[image].from(row), bottom - row);
        fill_block(row_block, column_block, problem.iou + (image * rows + row) * columns + left, columns);
      }
    }
  };
  parallel_for_runs(problem.batch, splits_rows ? rows : column_blocks, splits_rows ? row_cycles : block_cycles,
                    fill_part);
}

}  // namespace
}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(RotatedIou)
