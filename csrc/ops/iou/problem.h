// The IoU, GIoU, DIoU or CIoU of all pairs, and its gradients. The arithmetic is in core, because other families need
// it.
#pragma once

#include "core/iou_variants.h"
#include "core/problem.h"

namespace fastdet {

template <class T>
struct BoxPairs {
  IouKind kind;
  IouEpsilons<T> epsilons;
  int64_t batch, rows, columns;
  Strided<const T, 3> boxes1;  // [batch, rows, 4]
  Strided<const T, 3> boxes2;  // [batch, columns, 4]
};

template <class T>
struct BoxIou : BoxPairs<T> {
  T* iou;  // [batch, rows, columns]
};

// Lanes. The one number that is worth working out for a box before its pairs: its area for the plain IoU, and else
// its angle. It is NaN if the box is not finite.
template <IouKind Kind, class V>
FASTDET_INLINE V summarize(const Box<V>& box) {
  if constexpr (Kind == IouKind::kPlain) return area(box);
  const MeasuredBox<V> measured = measure<Kind>(box);
  return measured.angle + measured.taint;
}

// Lanes.
template <IouKind Kind, class V>
FASTDET_INLINE V matrix_entry(const Box<V>& a, V summary_a, const Box<V>& b, V summary_b,
                              const IouEpsilons<ScalarOf<V>>& epsilons) {
  if constexpr (Kind == IouKind::kPlain) return iou(a, summary_a, b, summary_b);
  MeasuredBox<V> first = measure<IouKind::kPlain>(a), second = measure<IouKind::kPlain>(b);
  first.angle = summary_a;
  second.angle = summary_b;
  first.taint = summary_a - summary_a;
  second.taint = Kind == IouKind::kComplete ? summary_b - summary_b : summary_b;
  return IouPair<Kind, V>(first, second, epsilons).value;
}

// `run` is called unless both gradients are empty.
template <class T>
struct BoxIouBackward : BoxPairs<T> {
  Strided<const T, 3> upstream;  // [batch, rows, columns]
  Box<T>* gradient1;             // [batch, rows]
  Box<T>* gradient2;             // [batch, columns]

  // Kernels put their lanes along a row. The formulas are symmetric, so the boxes change places if that makes the rows
  // long enough to fill the lanes, or contiguous.
  FASTDET_INLINE BoxIouBackward oriented() const {
    constexpr int64_t kLongEnough = 32;
    const auto [kind, epsilons, batch, rows, columns, boxes1, boxes2] = BoxPairs<T>(*this);
    const auto [data, strides] = upstream;
    const bool is_transposed = rows >= kLongEnough && strides[1] == 1 && strides[2] != 1;
    if (columns < kLongEnough ? rows <= columns : !is_transposed) return *this;
    return {{kind, epsilons, batch, columns, rows, boxes2, boxes1},
            {data, {strides[0], strides[2], strides[1]}},
            gradient2,
            gradient1};
  }
};

// The backward pass cuts each image's pairs into pieces. A piece gives each of its boxes a share of its gradient, and
// the shares are added in a fixed order. Pieces grow with the shorter side, which keeps the shares' memory linear.
struct Pieces {
  static constexpr int64_t kMostAlongShorterSide = 32;

  FASTDET_INLINE Pieces(int64_t rows, int64_t columns, int64_t least_height, int64_t least_width) {
    const int64_t side = at_least<int64_t>(divide_up(at_most(rows, columns), kMostAlongShorterSide), 1);
    height = round_up(side, least_height);
    width = round_up(side, least_width);
    down = divide_up(rows, height);
    across = divide_up(columns, width);
  }

  int64_t height, width, down, across;
};

// Lanes. The plain IoU is 0 for a box whose area is not finite, as it is for a point.
template <IouKind Kind, class V>
FASTDET_INLINE MeasuredBox<V> measure_for_gradient(const Box<V>& box) {
  const MeasuredBox<V> measured = measure<Kind>(box);
  if constexpr (Kind != IouKind::kPlain) return measured;
  const auto counts = measured.area - measured.area == 0;
  return measure<Kind>(
      Box<V>{counts ? box.x1 : V{}, counts ? box.y1 : V{}, counts ? box.x2 : V{}, counts ? box.y2 : V{}});
}

}  // namespace fastdet
