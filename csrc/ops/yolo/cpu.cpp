// The YOLOv1 operators. Few cells hold an object, so each is one pass over the grid with cell_math.h's formulas, and
// threads take whole images. yolo_detect feeds the detection family's driver.
#include "ops/detection/cpu.h"

#include "ops/yolo/cell_math.h"

namespace fastdet::FASTDET_ISA {
namespace {

FASTDET_INLINE int64_t image_cycles(const YoloGrid& grid) { return grid.cells() * (8 + grid.depth() / 4); }

template <class T>
void write_targets(const YoloGrid& grid, Strided<const T, 2> boxes, Strided<const int64_t, 1> labels, int64_t count,
                   T* targets) {
  const int64_t depth = grid.depth();
  memset(targets, 0, grid.cells() * depth * sizeof(T));
  for (int64_t index = 0; index < count; ++index) {
    if (is_bad_label(labels[index], grid.classes)) return fill(targets, grid.cells() * depth, T(__builtin_nan("")));
    const auto [cell, slots] = yolo_truth(row_as<Box, T>(boxes[index]), labels[index], grid.size);
    if (cell < 0 || targets[cell * depth + grid.classes] != 0) continue;
    targets[cell * depth + labels[index]] = 1;
    for (T* box = targets + cell * depth + grid.classes; box < targets + (cell + 1) * depth; box += kYoloBoxSlots) {
      box[0] = 1;
      box[1] = slots.x;
      box[2] = slots.y;
      box[3] = slots.w;
      box[4] = slots.h;
    }
  }
}

template <class T>
void solve(const YoloTargets<T>& problem) {
  const YoloGrid& grid = problem.grid;
  const int64_t count = problem.truths.count;
  parallel_for(grid.batch, image_cycles(grid) + 20 * count, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      write_targets(grid, problem.truths.boxes[image], problem.truths.labels[image], count,
                    problem.targets + image * grid.cells() * grid.depth());
    }
  });
}

// Calls `visit(term, cell, slot, error)` for each prediction of the image that a term applies to.
template <class T, class Visit>
FASTDET_INLINE void for_each_error_in(const YoloComparison<T>& comparison, int64_t image, Visit visit) {
  const YoloGrid grid = comparison.grid;
  const Strided<const T, 2> predictions = comparison.predictions[image], targets = comparison.targets[image];
  const auto visit_cells = [&](int64_t predictions_stride, int64_t targets_stride) FASTDET_LAMBDA {
    for (int64_t cell = 0; cell < grid.cells(); ++cell) {
      for_each_error<T>(grid, {predictions[cell].data, {predictions_stride}}, {targets[cell].data, {targets_stride}},
                        [&](YoloTerm term, int64_t slot, T error) FASTDET_LAMBDA { visit(term, cell, slot, error); });
    }
  };
  if (predictions.strides[1] == 1 && targets.strides[1] == 1) return visit_cells(1, 1);  // constants make a faster loop
  visit_cells(predictions.strides[1], targets.strides[1]);
}

template <class T>
void solve(const YoloLoss<T>& problem) {
  const YoloComparison<T>& comparison = problem.comparison;
  const int64_t batch = comparison.grid.batch;
  const Buffer<double> sums(batch * kYoloTerms);
  parallel_for(batch, image_cycles(comparison.grid), [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      double sum[kYoloTerms] = {};
      for_each_error_in(comparison, image,
                        [&](YoloTerm term, int64_t, int64_t, T error) FASTDET_LAMBDA { sum[term] += error * error; });
      memcpy(sums + image * kYoloTerms, sum, sizeof sum);
    }
  });
  for (int term = 0; term < kYoloTerms; ++term) {
    double total = 0;
    for (int64_t image = 0; image < batch; ++image) total += sums[image * kYoloTerms + term];
    *problem.terms[term] = total * scale_of<double>(comparison, term);
  }
}

template <class T>
void solve(const YoloLossBackward<T>& problem) {
  const YoloComparison<T>& comparison = problem.comparison;
  T slopes[kYoloTerms];
  for (int term = 0; term < kYoloTerms; ++term)
    slopes[term] = *problem.term_gradients[term] * T(2 * scale_of<double>(comparison, term));
  parallel_for(comparison.grid.batch, image_cycles(comparison.grid), [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      const Strided<T, 2> gradient = problem.gradient[image];
      fill_zeros(gradient, comparison.grid.cells(), comparison.grid.depth());
      for_each_error_in(comparison, image, [&](YoloTerm term, int64_t cell, int64_t slot, T error) FASTDET_LAMBDA {
        gradient[cell][slot] = error * slopes[term];
      });
    }
  });
}

template <class T>
class YoloPredictions final : public Predictions<T> {
 public:
  YoloPredictions(const YoloGrid& grid, Strided<const T, 3> predictions)
      : Predictions<T>(grid.batch, grid.cells() * grid.boxes, grid.classes), grid_(grid), predictions_(predictions) {}

  // A score never falls as the class value rises, so the cell's highest value gives the best one.
  int64_t find_passing(int64_t image, int64_t begin, int64_t end, Workspace<T>, PassingRows<T> passing) const override {
    for (int64_t first = begin; first < end; first += kLanes<T>) {
      const Tile tile = tile_of(image, end - first, [=](int64_t lane) { return first + lane; });
      const Lanes<T> highest = tile.cells.highest(0, grid_.classes);
      passing.add(counting_from<Integer<T>>(first), yolo_score(tile.confidences, highest), end - first);
    }
    return passing.count;
  }

  const Lanes<T>* scores(int64_t image, const Integer<T>* list, int64_t count, Workspace<T> workspace) const override {
    Lanes<T>* columns = workspace.tile;
    const Tile tile = tile_of(image, count, [=](int64_t lane) { return list[lane]; });
    tile.cells.read(grid_.classes, columns);
    for (int64_t label = 0; label < grid_.classes; ++label) {
      columns[label] = yolo_score(tile.confidences, columns[label]);
    }
    return columns;
  }

  void boxes(int64_t image, const Integer<T>* list, const int64_t*, int64_t count, Box<T>* boxes) const override {
    const uint32_t size = grid_.size;
    for (int64_t index = 0; index < count; ++index) {
      const uint32_t cell = cell_of(list[index]);
      boxes[index] = yolo_box(yolo_slots(box_of(image, list[index])), T(cell % size), T(cell / size), T(size));
    }
  }

 private:
  struct Tile {
    TileRows<T, T> cells;
    Lanes<T> confidences;
  };

  FASTDET_INLINE uint32_t cell_of(uint32_t row) const { return row / uint32_t(grid_.boxes); }

  FASTDET_INLINE Strided<const T, 1> box_of(int64_t image, uint32_t row) const {
    return predictions_[image][cell_of(row)].from(grid_.classes + int64_t(row % uint32_t(grid_.boxes)) * kYoloBoxSlots);
  }

  template <class RowNumber>
  Tile tile_of(int64_t image, int64_t count, RowNumber row) const {
    return {{predictions_[image], count, [&](int64_t lane) { return int64_t(cell_of(row(lane))); }},
            gather_column<T>([&](int lane) { return box_of(image, row(at_most<int64_t>(lane, count - 1))).data; })};
  }

  const YoloGrid grid_;
  const Strided<const T, 3> predictions_;
};

template <class T>
void solve(const YoloDetect<T>& problem) {
  detect(YoloPredictions<T>(problem.grid, problem.predictions), problem.detections);
}

}  // namespace

}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(YoloTargets)
FASTDET_COMPUTE_KERNELS(YoloLoss)
FASTDET_COMPUTE_KERNELS(YoloLossBackward)
FASTDET_COMPUTE_KERNELS(YoloDetect)
