// The arithmetic of one YOLOv1 cell, shared by the CPU and CUDA kernels.
#pragma once

#include "ops/yolo/problem.h"

namespace fastdet {

template <class T>
struct YoloTruth {
  int64_t cell;  // y cell * grid + x cell, or -1 for a truth that is ignored
  Centred<T> slots;
};

template <class T>
FASTDET_INLINE YoloTruth<T> yolo_truth(const Box<T>& box, int64_t label, int64_t grid) {
  const T x = (box.x1 + box.x2) / 2, y = (box.y1 + box.y2) / 2, cells = T(grid);
  if (!(is_object(box, label) && x >= 0 && x <= 1 && y >= 0 && y <= 1)) return {-1, {}};
  const int64_t column = at_most(int64_t(x * cells), grid - 1), row = at_most(int64_t(y * cells), grid - 1);
  return {row * grid + column,
          {x * cells - T(column), y * cells - T(row), (box.x2 - box.x1) * cells, (box.y2 - box.y1) * cells}};
}

// `box` starts at its object slot.
template <class T>
FASTDET_INLINE Centred<T> yolo_slots(Strided<const T, 1> box) {
  return row_as<Centred, T>(box.from(1));
}

// A predicted box in image fractions, for the cell at this column and row.
template <class T>
FASTDET_INLINE Box<T> yolo_box(const Centred<T>& slots, T column, T row, T cells) {
  return corners<T>({(column + slots.x) / cells, (row + slots.y) / cells, slots.w * slots.w, slots.h * slots.h});
}

// Lanes.
template <class T>
FASTDET_INLINE T yolo_score(T confidence, T class_value) {
  return at_most(at_least(confidence, T{}), T{} + 1) * at_most(at_least(class_value, T{}), T{} + 1);
}

template <class T>
struct ResponsibleBox {
  int64_t index;
  T iou;
  Centred<T> error;  // its four slots less what they should be
  T squared_error;
};

// `predicted` and `target` start at the first box of an object cell.
template <class T>
FASTDET_INLINE ResponsibleBox<T> responsible_box(Strided<const T, 1> predicted, Strided<const T, 1> target,
                                                 int64_t boxes, T cells) {
  const Centred<T> truth = yolo_slots(target);
  const Box<T> truth_box = corners<T>({truth.x / cells, truth.y / cells, truth.w / cells, truth.h / cells});
  const T root_w = square_root(truth.w / cells), root_h = square_root(truth.h / cells);
  ResponsibleBox<T> best{};
  for (int64_t index = 0; index < boxes; ++index) {
    const Centred<T> slots = yolo_slots(predicted.from(index * kYoloBoxSlots));
    const Box<T> box = yolo_box(slots, T(0), T(0), cells);
    const T overlap = iou(box, area(box), truth_box, area(truth_box));
    const Centred<T> error{slots.x - truth.x, slots.y - truth.y, slots.w - root_w, slots.h - root_h};
    const T squared = error.x * error.x + error.y * error.y + error.w * error.w + error.h * error.h;
    // The first NaN counts as the least, so that a diverged network shows in the loss.
    const bool closer = !(squared >= best.squared_error) && best.squared_error == best.squared_error;
    if (index == 0 || overlap > best.iou || (best.iou == 0 && closer)) best = {index, overlap, error, squared};
  }
  return best;
}

// Calls `visit(term, slot, error)` for each of a cell's slots that the loss counts.
template <class T, class Visit>
FASTDET_INLINE void for_each_error(const YoloGrid& grid, Strided<const T, 1> predicted, Strided<const T, 1> target,
                                   Visit visit) {
  int64_t responsible = -1;
  if (target[grid.classes] != 0) {
    for (int64_t slot = 0; slot < grid.classes; ++slot)
      visit(kYoloClassification, slot, predicted[slot] - target[slot]);
    const auto box = responsible_box(predicted.from(grid.classes), target.from(grid.classes), grid.boxes, T(grid.size));
    const int64_t slot = grid.classes + box.index * kYoloBoxSlots;
    responsible = box.index;
    visit(kYoloObject, slot, predicted[slot] - box.iou);
    visit(kYoloLocalization, slot + 1, box.error.x);
    visit(kYoloLocalization, slot + 2, box.error.y);
    visit(kYoloLocalization, slot + 3, box.error.w);
    visit(kYoloLocalization, slot + 4, box.error.h);
  }
  for (int64_t box = 0, slot = grid.classes; box < grid.boxes; ++box, slot += kYoloBoxSlots) {
    if (box != responsible) visit(kYoloNoObject, slot, predicted[slot]);
  }
}

// What a term's sum of squares is multiplied by, worked out as a `Result`.
template <class Result, class T>
FASTDET_INLINE Result scale_of(const YoloComparison<T>& comparison, int term) {
  const Result weight = term == kYoloLocalization ? comparison.coord_weight
                        : term == kYoloNoObject   ? comparison.noobj_weight
                                                  : T(1);
  return weight / Result(at_least<int64_t>(comparison.grid.batch, 1));
}

}  // namespace fastdet
