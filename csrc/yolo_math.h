// The arithmetic of one YOLOv1 cell, shared by the CPU and CUDA kernels.
#pragma once

#include "box_math.h"

namespace fastdet {

// A cell holds the class slots, then these for each box: object, x, y, w, h.
constexpr int kYoloBoxSlots = 5;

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

template <class T>
FASTDET_INLINE Centred<T> yolo_slots(const T* box) {
  return {box[1], box[2], box[3], box[4]};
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

// `predicted` and `target` point at the first box of an object cell.
template <class T>
FASTDET_INLINE ResponsibleBox<T> responsible_box(const T* predicted, const T* target, int64_t boxes, T cells) {
  const Centred<T> truth = yolo_slots(target);
  const Box<T> truth_box = corners<T>({truth.x / cells, truth.y / cells, truth.w / cells, truth.h / cells});
  const T root_w = square_root(truth.w / cells), root_h = square_root(truth.h / cells);
  ResponsibleBox<T> best{};
  for (int64_t index = 0; index < boxes; ++index) {
    const Centred<T> slots = yolo_slots(predicted + index * kYoloBoxSlots);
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

}  // namespace fastdet
