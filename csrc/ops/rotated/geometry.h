// The IoU of rotated boxes, step for step as in fastdet/ops/rotated/reference.py, which explains the method.
//
// V is double or a vector of doubles, whatever the inputs' type: the error grows with a box's length over its width.
#pragma once

#include "core/box_math.h"

namespace fastdet::rotated {

// Within this, no step overflows.
constexpr double kFarthest = 1e150;

// The width lies along (cos, -sin), at most 45 degrees from the x axis. A box that overlaps nothing has no size.
template <class V>
struct Rectangle {
  V x, y, half_width, half_height, cos, sin;
};

template <class V>
FASTDET_INLINE V magnitude(V value) {
  return larger(value, -value);
}

template <class V>
FASTDET_INLINE V clamped(V value, V low, V high) {
  return smaller(larger(value, low), high);
}

// The same angle in about -90..90, give or take half turns. Every step is exact.
template <class V>
FASTDET_INLINE V without_half_turns(V degrees) {
  constexpr double kFactors[] = {0x1p768, 0x1p384, 0x1p192, 0x1p96, 0x1p48, 0x1p24, 0x1p12};
  constexpr double kPeriods[] = {180 * 0x1p24, 180}, kRounder = 0x1.8p52;
  for (const double factor : kFactors)
    degrees = magnitude(degrees) >= factor * 0x1p54 ? degrees * (1 / factor) : degrees;
  for (const double period : kPeriods) degrees -= ((degrees * (1 / period) + kRounder) - kRounder) * period;
  return degrees;
}

template <class V>
FASTDET_INLINE Rectangle<V> rectangle(V x, V y, V width, V height, V degrees) {
  const V zero = {};
  const auto counts = (magnitude(x) < kFarthest) & (magnitude(y) < kFarthest) & (width > 0) & (width < kFarthest) &
                      (height > 0) & (height < kFarthest) & (degrees - degrees == 0);
  degrees = without_half_turns(counts ? degrees : zero);
  const V quarter_turn = degrees > 45 ? zero + 90 : degrees <= -45 ? zero - 90 : zero;
  const V radians = (degrees - quarter_turn) * (M_PI / 180), square = radians * radians;
  V cos = zero + 1, sin = zero + 1;
  for (int power = 16; power > 0; power -= 2) {
    cos = 1 - cos * (square * (1.0 / (power * (power - 1))));
    sin = 1 - sin * (square * (1.0 / (power * (power + 1))));
  }
  const V along = quarter_turn == 0 ? width : height, across = quarter_turn == 0 ? height : width;
  return {counts ? x : zero, counts ? y : zero, counts ? along * 0.5 : zero, counts ? across * 0.5 : zero, cos,
          sin * radians};
}

template <class V>
FASTDET_INLINE V area(const Rectangle<V>& box) {
  return (box.half_width + box.half_width) * (box.half_height + box.half_height);
}

// Two rectangles, with the second in the frame of the first, mirrored so that its width points up and to the right.
template <class V>
class Pair {
 public:
  FASTDET_INLINE Pair(const Rectangle<V>& a, const Rectangle<V>& b) : a_(a), b_(b) {
    const V zero = {}, dx = b.x - a.x, dy = b.y - a.y;
    const V sin = b.cos * a.sin - b.sin * a.cos, y = dx * a.sin + dy * a.cos;
    b_.x = dx * a.cos - dy * a.sin;
    b_.y = sin < 0 ? -y : y;
    b_.cos = sin == 0 ? zero + 1 : larger(b.cos * a.cos + b.sin * a.sin, zero);
    b_.sin = magnitude(sin);
    most_shared_ = smaller(shared_with_hull(a, b, b_.x, y),
                           shared_with_hull(b, a, dx * b.cos - dy * b.sin, dx * b.sin + dy * b.cos));
  }

  // Never below `iou`, not even by rounding, and at a quarter of its cost.
  FASTDET_INLINE V iou_bound() const { return over_union(most_shared_); }

  FASTDET_INLINE V iou() const {
    const auto [x, y, half_width, half_height, cos, sin] = b_;
    const V least = V{} + 0x1p-100, secant = 1 / larger(cos, least), cosecant = 1 / larger(sin, least);
    const Edge along{half_width, cos, sin, secant, cosecant}, across{half_height, sin, cos, cosecant, secant};
    const V first = under(along, x - half_height * sin, y + half_height * cos) -
                    under(along, x + half_height * sin, y - half_height * cos);
    const V second = under(across, x - half_width * cos, half_width * sin - y) -
                     under(across, x + half_width * cos, -(y + half_width * sin));
    return over_union(smaller(first + second, most_shared_));
  }

 private:
  struct Edge {
    V half_length, cos, sin, secant, cosecant;
  };

  FASTDET_INLINE static V shared_length(V half, V centre, V reach) {
    return larger(smaller(centre + reach, half) - larger(centre - reach, -half), V{});
  }

  // The area that `box` shares with the hull, in its own frame, of the other at (x, y).
  FASTDET_INLINE V shared_with_hull(const Rectangle<V>& box, const Rectangle<V>& other, V x, V y) const {
    return shared_length(box.half_width, x, other.half_width * b_.cos + other.half_height * b_.sin) *
           shared_length(box.half_height, y, other.half_width * b_.sin + other.half_height * b_.cos);
  }

  // The integral of y dx along a rising edge whose middle is at (x, y), once it is clamped into the first rectangle.
  FASTDET_INLINE V under(const Edge& edge, V x, V y) const {
    const V right = a_.half_width, top = a_.half_height;
    const V start = clamped((-right - x) * edge.secant, -edge.half_length, edge.half_length);
    const V end = clamped((right - x) * edge.secant, -edge.half_length, edge.half_length);
    const V enters = clamped((-top - y) * edge.cosecant, start, end);
    const V leaves = clamped((top - y) * edge.cosecant, start, end);
    const V low = clamped(y + start * edge.sin, -top, top), high = clamped(y + end * edge.sin, -top, top);
    return (low * (end - start) + (high - low) * (end - (enters + leaves) * 0.5)) * edge.cos;
  }

  FASTDET_INLINE V over_union(V shared) const {
    return shared > 0 ? intersection_over_union(shared, area(a_), area(b_)) : V{};
  }

  Rectangle<V> a_, b_;
  V most_shared_;
};

// An upright box that another rectangle's hull must touch for their IoU to be above `threshold`. For 0 it is the hull.
//
// To cover a share t of a rectangle, up to a half, the other must reach t of the way into its hull, because a rectangle
// is thickest at its middle. The slack allows for the IoU's error, which for a needle has no useful limit. Edges may be
// rounded to any type afterwards: that keeps their order, so boxes that touch still do.
template <class V>
FASTDET_INLINE Box<V> core(const Rectangle<V>& box, double threshold) {
  constexpr double kSlack = 0.01, kMargin = 0x1p-30, kNeedle = 1e-11;
  const double scale = 1 - 2 * clamped(threshold - kSlack, 0.0, 0.5 - kSlack);
  const V infinity = V{} + double(INFINITY), sin = magnitude(box.sin), size = box.half_width + box.half_height;
  const V margin = area(box) > 0
                       ? (smaller(box.half_width, box.half_height) < size * kNeedle ? infinity : size * kMargin)
                       : -infinity;
  const V x = (box.half_width * box.cos + box.half_height * sin) * scale + margin;
  const V y = (box.half_width * sin + box.half_height * box.cos) * scale + margin;
  return {box.x - x, box.y - y, box.x + x, box.y + y};
}

template <class V>
FASTDET_INLINE Box<V> hull(const Rectangle<V>& box) {
  return core(box, 0);
}

}  // namespace fastdet::rotated
