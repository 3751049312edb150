// 1 - GIoU, 1 - DIoU and 1 - CIoU, as formulas for the elementwise driver.
#pragma once

#include "core/elementwise.h"
#include "core/iou_variants.h"

namespace fastdet {

template <IouKind Kind, class T>
struct IouLoss {
  using Scalar = T;
  static constexpr int kWidth = 4;

  template <class V>
  FASTDET_INLINE V loss(const Box<V>& first, const Box<V>& second) const {
    return 1 - IouPair<Kind, V>(measure<Kind>(first), measure<Kind>(second), epsilons).value;
  }

  template <class V>
  FASTDET_INLINE ForBoth<Box<V>> gradients(const Box<V>& first, const Box<V>& second, V upstream) const {
    const MeasuredBox<V> a = measure<Kind>(first), b = measure<Kind>(second);
    const auto partials = IouPair<Kind, V>(a, b, epsilons).partials(-upstream);
    return {box_gradient<Kind>(a, partials.first), box_gradient<Kind>(b, partials.second)};
  }

  IouEpsilons<T> epsilons;
};

template <class T>
using GeneralizedIouLoss = IouLoss<IouKind::kGeneralized, T>;
template <class T>
using DistanceIouLoss = IouLoss<IouKind::kDistance, T>;
template <class T>
using CompleteIouLoss = IouLoss<IouKind::kComplete, T>;

// Calls `function` with the formula of this kind.
template <class T, class Function>
auto with_iou_loss(IouKind kind, const IouEpsilons<T>& epsilons, Function function) {
  if (kind == IouKind::kGeneralized) return function(GeneralizedIouLoss<T>{epsilons});
  if (kind == IouKind::kDistance) return function(DistanceIouLoss<T>{epsilons});
  return function(CompleteIouLoss<T>{epsilons});
}

}  // namespace fastdet
