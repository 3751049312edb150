// The YOLOv1 operators. Few cells hold an object, so each is one pass over the grid with yolo_math.h's formulas, and
// threads take whole images. Detection is a Scene for detector.cpp.
#include "detection.h"
#include "yolo_math.h"

namespace fastdet::FASTDET_ISA {
namespace {

FASTDET_INLINE int64_t depth_of(const YoloGrid& grid) { return grid.classes + kYoloBoxSlots * grid.boxes; }
FASTDET_INLINE int64_t cells_of(const YoloGrid& grid) { return grid.size * grid.size; }
FASTDET_INLINE int64_t image_cycles(const YoloGrid& grid) { return cells_of(grid) * (8 + depth_of(grid) / 4); }

template <class T>
void write_targets(const YoloGrid& grid, const Box<T>* boxes, const int64_t* labels, int64_t count, T* targets) {
  const int64_t depth = depth_of(grid);
  memset(targets, 0, cells_of(grid) * depth * sizeof(T));
  for (int64_t index = 0; index < count; ++index) {
    if (is_bad_label(labels[index], grid.classes)) return fill(targets, cells_of(grid) * depth, T(__builtin_nan("")));
    const auto [cell, slots] = yolo_truth(boxes[index], labels[index], grid.size);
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
      write_targets(grid, problem.truths.boxes + image * count, problem.truths.labels + image * count, count,
                    problem.targets + image * cells_of(grid) * depth_of(grid));
    }
  });
}

enum Term { kLocalization, kObject, kNoObject, kClassification, kTermCount };

// Calls `visit(term, position, error)` for each prediction of the image that a term applies to.
template <class T, class Visit>
FASTDET_INLINE void for_each_error(const YoloComparison<T>& comparison, int64_t image, Visit visit) {
  const YoloGrid grid = comparison.grid;
  const T *predictions = comparison.predictions, *targets = comparison.targets;
  for (int64_t cell = image * cells_of(grid); cell < (image + 1) * cells_of(grid); ++cell) {
    const int64_t start = cell * depth_of(grid), first_box = start + grid.classes;
    int64_t responsible = -1;
    if (targets[first_box] != 0) {
      for (int64_t slot = start; slot < first_box; ++slot) {
        visit(kClassification, slot, predictions[slot] - targets[slot]);
      }
      const auto best = responsible_box(predictions + first_box, targets + first_box, grid.boxes, T(grid.size));
      responsible = best.index;
      const int64_t box = first_box + responsible * kYoloBoxSlots;
      visit(kObject, box, predictions[box] - best.iou);
      visit(kLocalization, box + 1, best.error.x);
      visit(kLocalization, box + 2, best.error.y);
      visit(kLocalization, box + 3, best.error.w);
      visit(kLocalization, box + 4, best.error.h);
    }
    for (int64_t index = 0, box = first_box; index < grid.boxes; ++index, box += kYoloBoxSlots) {
      if (index != responsible) visit(kNoObject, box, predictions[box]);
    }
  }
}

template <class T>
double scale_of(Term term, const YoloComparison<T>& comparison) {
  const double weight = term == kLocalization ? comparison.coord_weight
                        : term == kNoObject   ? comparison.noobj_weight
                                              : 1;
  return weight / at_least<int64_t>(comparison.grid.batch, 1);
}

template <class T>
void solve(const YoloLoss<T>& problem) {
  const YoloComparison<T>& comparison = problem.comparison;
  const int64_t batch = comparison.grid.batch;
  const Buffer<double> sums(batch * kTermCount);
  parallel_for(batch, image_cycles(comparison.grid), [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      double sum[kTermCount] = {};
      for_each_error(comparison, image,
                     [&](Term term, int64_t, T error) FASTDET_LAMBDA { sum[term] += error * error; });
      memcpy(sums + image * kTermCount, sum, sizeof sum);
    }
  });
  const auto& [localization, object, no_object, classification] = problem.terms;
  T* const results[] = {localization, object, no_object, classification};
  for (int term = 0; term < kTermCount; ++term) {
    double total = 0;
    for (int64_t image = 0; image < batch; ++image) total += sums[image * kTermCount + term];
    *results[term] = total * scale_of(Term(term), comparison);
  }
}

template <class T>
void solve(const YoloLossBackward<T>& problem) {
  const YoloComparison<T>& comparison = problem.comparison;
  const auto& [localization, object, no_object, classification] = problem.term_gradients;
  T slopes[] = {*localization, *object, *no_object, *classification};
  for (int term = 0; term < kTermCount; ++term) slopes[term] *= T(2 * scale_of(Term(term), comparison));
  const int64_t image_size = cells_of(comparison.grid) * depth_of(comparison.grid);
  parallel_for(comparison.grid.batch, image_cycles(comparison.grid), [&](int64_t begin, int64_t end) {
    T* gradient = problem.gradient;
    for (int64_t image = begin; image < end; ++image) {
      memset(gradient + image * image_size, 0, image_size * sizeof(T));
      for_each_error(comparison, image,
                     [&](Term term, int64_t slot, T error) FASTDET_LAMBDA { gradient[slot] = error * slopes[term]; });
    }
  });
}

template <class T>
class YoloScene final : public Scene<T> {
 public:
  YoloScene(const YoloGrid& grid, const T* predictions)
      : Scene<T>(grid.batch, cells_of(grid) * grid.boxes, grid.classes), grid_(grid), predictions_(predictions) {}

  // A score never falls as the class value rises, so the cell's highest value gives the best one.
  int64_t find_live(int64_t image, int64_t begin, int64_t end, Lanes<T>*, LiveRows<T> live) const override {
    for (int64_t first = begin; first < end; first += kLanes<T>) {
      const Tile tile = tile_of(image, end - first, [=](int64_t lane) { return first + lane; });
      const Lanes<T> highest = tile.cells.highest(0, grid_.classes);
      live.add(counting_from<Integer<T>>(first), yolo_score(tile.confidences, highest), end - first);
    }
    return live.count;
  }

  const Lanes<T>* scores(int64_t image, const Integer<T>* list, int64_t count, Lanes<T>* columns) const override {
    const Tile tile = tile_of(image, count, [=](int64_t lane) { return list[lane]; });
    tile.cells.read(grid_.classes, columns);
    for (int64_t label = 0; label < grid_.classes; ++label) {
      columns[label] = yolo_score(tile.confidences, columns[label]);
    }
    return columns;
  }

  void boxes(int64_t image, const Integer<T>* list, int64_t count, Box<T>* boxes) const override {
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
  FASTDET_INLINE const T* image_of(int64_t image) const {
    return predictions_ + image * cells_of(grid_) * depth_of(grid_);
  }

  FASTDET_INLINE const T* box_of(int64_t image, uint32_t row) const {
    return image_of(image) + (cell_of(row) + int64_t(1)) * grid_.classes + int64_t(row) * kYoloBoxSlots;
  }

  template <class RowNumber>
  Tile tile_of(int64_t image, int64_t count, RowNumber row) const {
    return {{image_of(image), depth_of(grid_), count, [&](int64_t lane) { return int64_t(cell_of(row(lane))); }},
            gather_column<T>([&](int lane) { return box_of(image, row(at_most<int64_t>(lane, count - 1))); })};
  }

  const YoloGrid grid_;
  const T* predictions_;
};

template <class T>
void solve(const YoloDetect<T>& problem) {
  detect(YoloScene<T>(problem.grid, problem.predictions), problem.detections);
}

}  // namespace

FASTDET_COMPUTE_KERNELS(YoloTargets)
FASTDET_COMPUTE_KERNELS(YoloLoss)
FASTDET_COMPUTE_KERNELS(YoloLossBackward)
FASTDET_COMPUTE_KERNELS(YoloDetect)

}  // namespace fastdet::FASTDET_ISA
