// How far apart two boxes can be when one suppresses the other, in cells of a grid.
//
// If two boxes have an IoU above t, their centres are less than (1 - t) / 2t of either one's width apart, and likewise
// in height. That distance is a box's reach.
#pragma once

#include "core/cpu/vector_math.h"

namespace fastdet::FASTDET_ISA {

// Below this threshold or area, underflow can lift a computed IoU far above the true one, so it says nothing of
// distance.
constexpr double kLeastThreshold = 1e-3, kLeastArea = 1e-25;
// Loosens each bound beyond any rounding error.
constexpr double kMargin = 1e-4;

// Boxes with no area, or an infinite one, have IoU 0 with everything.
template <class V>
FASTDET_INLINE auto can_overlap(V area) {
  return (area > 0) & (area - area == 0);
}

// What the true IoU exceeds if the computed one exceeds `threshold`.
template <class T>
FASTDET_INLINE T safe_threshold(T threshold) {
  return threshold < kLeastThreshold ? 0 : threshold * (1 - kMargin);
}

// The reach over the size.
template <class V>
FASTDET_INLINE V reach_factor(V safe_threshold) {
  return (1 / safe_threshold - 1) / 2;
}

template <class V>
FASTDET_INLINE V centre(V low, V high) {
  return low / 2 + high / 2;
}

// More than the error of a position that is computed from these edges.
template <class V>
FASTDET_INLINE V rounding_at(V low, V high) {
  using F = Format<ElementOf<V>>;
  return at_least(high, -low) * (4 * F::kEpsilon) + 4 * F::kSmallestNormal;
}

// It never falls as the position rises, which is all that exactness needs. It is clamped only beyond where neighbouring
// values of T are a cell apart.
template <class T>
FASTDET_INLINE Integers<T> cell_number(Lanes<T> position_in_cells) {
  const Lanes<T> farthest = broadcast(T(Format<T>::kSingle ? 0x1p29 : 0x1p51));
  const Lanes<T> clamped = at_most(farthest, at_least(-farthest, position_in_cells));
  if constexpr (Format<T>::kSingle) return __builtin_convertvector(clamped, Integers<T>);
  return Integers<T>(clamped + Format<T>::kRounder) - Integers<T>(broadcast(Format<T>::kRounder));
}

template <class T>
struct CellRange {
  Integers<T> first, further;  // the number of further cells is cut at 2^30
};

// The cells within `distance` of the centre between two edges.
template <class T>
FASTDET_INLINE CellRange<T> cells_in_reach(Lanes<T> low, Lanes<T> high, Lanes<T> distance, T cells_per_unit) {
  distance += rounding_at(low, high);
  const Integers<T> first = cell_number<T>((centre(low, high) - distance) * cells_per_unit);
  const Integers<T> last = cell_number<T>((centre(low, high) + distance) * cells_per_unit);
  return {first, at_most(last - first, Integers<T>{} + (1 << 30))};
}

}  // namespace fastdet::FASTDET_ISA
