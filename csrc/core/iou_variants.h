// GIoU, DIoU and CIoU, and the derivatives of these and of the plain IoU. Everything here takes scalars or lanes, and
// gives the same bits for both. fastdet/ops/core/iou_variants.py states the formulas.
//
//   const auto a = measure<kind>(predicted), b = measure<kind>(truth);
//   const IouPair<kind, T> pair(a, b, epsilons);
//   loss = 1 - pair.value;
//   gradient = box_gradient<kind>(a, pair.partials(-weight).first);
#pragma once

#include "core/box_math.h"

namespace fastdet {

enum class IouKind { kPlain, kGeneralized, kDistance, kComplete };

// Calls `function.operator()<kind>()`, so that each kind gets its own code.
template <class Function>
void with_iou_kind(IouKind kind, Function function) {
  if (kind == IouKind::kPlain) return function.template operator()<IouKind::kPlain>();
  if (kind == IouKind::kGeneralized) return function.template operator()<IouKind::kGeneralized>();
  if (kind == IouKind::kDistance) return function.template operator()<IouKind::kDistance>();
  function.template operator()<IouKind::kComplete>();
}

// What is added to three divisors: the union, the hull's area or squared diagonal, and that of CIoU's alpha.
template <class T>
struct IouEpsilons {
  T of_union, of_hull, of_alpha;
};

template <class T>
FASTDET_INLINE T quotient_or_zero(T dividend, T divisor) {
  return divisor > 0 ? dividend / divisor : T{};
}

// atan(width / height), or 0 for 0 / 0, within three units in the last place. Turning by 0, 45 or 90 degrees brings
// the tangent within tan(22.5 degrees) of 0, where the Taylor series is short.
template <class T>
FASTDET_INLINE T aspect_angle(T width, T height) {
  using Scalar = ScalarOf<T>;
  constexpr int kTerms = sizeof(Scalar) == 4 ? 9 : 20;
  constexpr Scalar kBound = Scalar(M_SQRT2 - 1);
  const T rise = larger(width, -width), run = larger(height, -height);
  const auto is_steep = rise * kBound > run, is_flat = rise <= run * kBound;
  const T turn = is_flat ? T{} : is_steep ? T{} + Scalar(M_PI_2) : T{} + Scalar(M_PI_4);
  const T turned_rise = is_flat ? rise : is_steep ? -run : rise - run;
  const T turned_run = is_flat ? run : is_steep ? rise : rise + run;
  const T tangent = quotient_or_zero(turned_rise, turned_run);
  const T square = tangent * tangent;
  T series = T{} + Scalar(1.0 / (2 * kTerms - 1));
  for (int term = kTerms - 2; term > 0; --term) series = Scalar(1.0 / (2 * term + 1)) - series * square;
  const T angle = turn + (tangent - tangent * (series * square));
  return (height < 0 ? -width : width) < 0 ? -angle : angle;
}

// A box with all that depends on it alone. The sides of an inverted box are negative.
template <class T>
struct MeasuredBox {
  Box<T> box;
  T width, height, area;
  T angle;  // for CIoU only
  T taint;  // 0, or NaN if the box is not finite
};

template <IouKind Kind, class T>
FASTDET_INLINE MeasuredBox<T> measure(const Box<T>& box, ScalarOf<T> height_epsilon = 0) {
  const T width = box.x2 - box.x1, height = (box.y2 - box.y1) + height_epsilon;
  const T angle = Kind == IouKind::kComplete ? aspect_angle(width, height) : T{};
  return {box, width, height, width * height, angle, nan_unless_finite(box)};
}

// For gradients.
template <class T>
FASTDET_INLINE Box<T> operator+(const Box<T>& a, const Box<T>& b) {
  return {a.x1 + b.x1, a.y1 + b.y1, a.x2 + b.x2, a.y2 + b.y2};
}

// Derivatives by a box's edges, area and angle, as if those were independent. They add up over the box's pairs, so
// `box_gradient` is needed only once for each box.
template <class T>
struct BoxPartials {
  Box<T> edges;
  T area, angle;

  FASTDET_INLINE BoxPartials operator+(const BoxPartials& other) const {
    return {edges + other.edges, area + other.area, angle + other.angle};
  }
};

template <IouKind Kind, class T>
FASTDET_INLINE Box<T> box_gradient(const MeasuredBox<T>& box, const BoxPartials<T>& by) {
  T by_width = by.area * box.height, by_height = by.area * box.width;
  if constexpr (Kind == IouKind::kComplete) {
    const T diagonal = box.width * box.width + box.height * box.height;
    by_width = by_width + by.angle * quotient_or_zero(box.height, diagonal);
    by_height = by_height - by.angle * quotient_or_zero(box.width, diagonal);
  }
  return {by.edges.x1 - by_width, by.edges.y1 - by_height, by.edges.x2 + by_width, by.edges.y2 + by_height};
}

template <class Value>
struct ForBoth {
  Value first, second;
};

// Of two like edges, the inner bounds the intersection and the outer the hull. Equal edges share both derivatives.
template <class T>
FASTDET_INLINE ForBoth<T> by_edge(T first, T second, T of_lower, T of_higher) {
  const T shared = (of_lower + of_higher) * ScalarOf<T>(0.5);
  const auto is_lower = first < second, is_higher = second < first;
  return {is_lower ? of_lower : is_higher ? of_higher : shared, is_lower ? of_higher : is_higher ? of_lower : shared};
}

// Two boxes. The hull is the smallest box around both. The value and all derivatives are NaN unless both are finite.
template <IouKind Kind, class T>
class IouPair {
  using Scalar = ScalarOf<T>;
  static constexpr Scalar kAspectScale = Scalar(4 / (M_PI * M_PI));

 public:
  T value;

  FASTDET_INLINE IouPair(const MeasuredBox<T>& first, const MeasuredBox<T>& second,
                         const IouEpsilons<Scalar>& epsilons = {})
      : a_(first.box), b_(second.box), taint_(first.taint + second.taint) {
    width_ = larger(smaller(a_.x2, b_.x2) - larger(a_.x1, b_.x1), T{});
    height_ = larger(smaller(a_.y2, b_.y2) - larger(a_.y1, b_.y1), T{});
    const T intersection = width_ * height_, covered = (first.area + second.area) - intersection;
    union_ = intersection > 0 ? covered + epsilons.of_union : T{};
    value = iou_ = quotient_or_zero(intersection, union_);
    if constexpr (Kind != IouKind::kPlain) {
      hull_width_ = larger(a_.x2, b_.x2) - smaller(a_.x1, b_.x1);
      hull_height_ = larger(a_.y2, b_.y2) - smaller(a_.y1, b_.y1);
      if constexpr (Kind == IouKind::kGeneralized) {
        const T hull_area = hull_width_ * hull_height_;
        hull_ = hull_area + epsilons.of_hull;
        penalty_ = quotient_or_zero(hull_area - covered, hull_);
      } else {
        shift_x_ = ((a_.x1 + a_.x2) - (b_.x1 + b_.x2)) * Scalar(0.5);
        shift_y_ = ((a_.y1 + a_.y2) - (b_.y1 + b_.y2)) * Scalar(0.5);
        hull_ = (hull_width_ * hull_width_ + hull_height_ * hull_height_) + epsilons.of_hull;
        penalty_ = quotient_or_zero(shift_x_ * shift_x_ + shift_y_ * shift_y_, hull_);
      }
      value = value - penalty_;
    }
    if constexpr (Kind == IouKind::kComplete) {
      turn_ = first.angle - second.angle;
      const T mismatch = kAspectScale * (turn_ * turn_);
      alpha_ = quotient_or_zero(mismatch, ((1 - iou_) + mismatch) + epsilons.of_alpha);
      value = value - alpha_ * mismatch;
    }
    value = value + taint_;
  }

  // Of `upstream * value`. Boxes that only touch count as apart, and CIoU's alpha is a constant.
  FASTDET_INLINE ForBoth<BoxPartials<T>> partials(T upstream) const {
    const T per_union = quotient_or_zero(upstream, union_);
    const T per_hull = Kind == IouKind::kPlain ? T{} : quotient_or_zero(upstream, hull_);
    T by_area = taint_ - per_union * iou_, by_hull_width = {}, by_hull_height = {}, by_angle = {};
    if constexpr (Kind == IouKind::kGeneralized) {
      by_area = by_area + per_hull;
      const T by_hull = per_hull * (penalty_ - 1);
      by_hull_width = by_hull * hull_height_;
      by_hull_height = by_hull * hull_width_;
    } else if constexpr (Kind != IouKind::kPlain) {
      const T by_hull = per_hull * (penalty_ + penalty_);
      by_hull_width = by_hull * hull_width_;
      by_hull_height = by_hull * hull_height_;
    }
    if constexpr (Kind == IouKind::kComplete) by_angle = upstream * (alpha_ * (turn_ * (-2 * kAspectScale)));

    const T by_intersection = union_ > 0 ? per_union - by_area : T{};
    const T by_width = by_intersection * height_, by_height = by_intersection * width_;
    const ForBoth<T> x1 = by_edge(a_.x1, b_.x1, -by_hull_width, -by_width);
    const ForBoth<T> y1 = by_edge(a_.y1, b_.y1, -by_hull_height, -by_height);
    const ForBoth<T> x2 = by_edge(a_.x2, b_.x2, by_width, by_hull_width);
    const ForBoth<T> y2 = by_edge(a_.y2, b_.y2, by_height, by_hull_height);
    Box<T> first{x1.first, y1.first, x2.first, y2.first}, second{x1.second, y1.second, x2.second, y2.second};
    if constexpr (Kind == IouKind::kDistance || Kind == IouKind::kComplete) {
      const T x = per_hull * shift_x_, y = per_hull * shift_y_;
      first = {first.x1 - x, first.y1 - y, first.x2 - x, first.y2 - y};
      second = {second.x1 + x, second.y1 + y, second.x2 + x, second.y2 + y};
    }
    return {{first, by_area, by_angle}, {second, by_area, -by_angle}};
  }

 private:
  Box<T> a_, b_;
  T taint_, width_, height_, iou_;
  T union_;                                                          // 0 for boxes that are apart
  T hull_width_ = {}, hull_height_ = {}, hull_ = {}, penalty_ = {};  // `hull_` is the penalty's divisor
  T shift_x_ = {}, shift_y_ = {}, turn_ = {}, alpha_ = {};
};

}  // namespace fastdet
