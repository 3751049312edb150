// The box and distance terms of task_aligned_loss at one point, and their gradient, for the CPU and CUDA kernels.
//
// Everything here takes scalars or lanes. `output(column)` reads one of the point's 4 * bins raw outputs.
#pragma once

#include "ops/task_aligned/problem.h"

namespace fastdet {

// A true distance stays this far below the last bin.
constexpr double kBinMargin = 0.01;

// One side's distance, and with several bins the terms of its softmax.
template <class T>
struct Side {
  T distance, peak, sum;
};

template <class T, class Output>
FASTDET_INLINE Side<T> decode_side(int bins, Output output) {
  T peak = output(0), sum = {}, moment = {};
  if (bins == 1) return {peak, peak, sum};
  for (int bin = 1; bin < bins; ++bin) peak = larger(peak, output(bin));
  for (int bin = 0; bin < bins; ++bin) {
    const T weight = exponential(output(bin) - peak);
    sum += weight;
    moment += weight * ScalarOf<T>(bin);
  }
  return {moment / sum, peak, sum};
}

// Where a box's edge lies. The sides are left, top, right and bottom.
template <class T>
FASTDET_INLINE T edge_at(int side, T coordinate, T distance, T stride) {
  return side < 2 ? coordinate - distance * stride : coordinate + distance * stride;
}

// A positive and its truth, measured in strides from its point.
template <class T>
class Regression {
  using Scalar = ScalarOf<T>;

 public:
  template <class S, class Output>
  FASTDET_INLINE Regression(const AnchorFreeHead<Scalar, S>& head, Output output, const Box<T>& truth, T x, T y,
                            T stride)
      : bins_(head.bins),
        wanted_{(x - truth.x1) / stride, (y - truth.y1) / stride, (truth.x2 - x) / stride, (truth.y2 - y) / stride},
        l1_units_{l1_unit(stride, head.image_width), l1_unit(stride, head.image_height)} {
    for_each_side(
        [&](int side) { sides_[side] = decode_side<T>(bins_, [&](int bin) { return output(side * bins_ + bin); }); });
  }

  FASTDET_INLINE T box_loss() const { return 1 - ciou(predicted(), truth()).value; }

  template <class Output>
  FASTDET_INLINE T distance_loss(Output output) const {
    T total = {};
    for_each_side([&](int side) {
      if (bins_ == 1) {
        const T error = sides_[side].distance - wanted_[side];
        total += (error < 0 ? -error : error) * l1_units_[side % 2];
        return;
      }
      total += logarithm(sides_[side].sum);
      for (int bin = 0; bin < bins_; ++bin) {
        const T share = wanted_share(side, bin);
        total += share > 0 ? share * (sides_[side].peak - output(side * bins_ + bin)) : T{};
      }
    });
    return total * Scalar(0.25);
  }

  // Calls `write(column, derivative)` for `box_scale * box_loss + distance_scale * distance_loss`.
  template <class Output, class Write>
  FASTDET_INLINE void gradient(Output output, T box_scale, T distance_scale, Write write) const {
    const MeasuredBox<T> box = predicted();
    const Box<T> by_edge = box_gradient<IouKind::kComplete>(box, ciou(box, truth()).partials(-box_scale).first);
    const T by_distance[] = {-by_edge.x1, -by_edge.y1, by_edge.x2, by_edge.y2};
    const T side_scale = distance_scale * Scalar(0.25);
    for_each_side([&](int side) {
      const Side<T> own = sides_[side];
      if (bins_ == 1) {
        const T sign = own.distance > wanted_[side] ? T{} + 1 : own.distance < wanted_[side] ? T{} - 1 : T{};
        write(side, by_distance[side] + side_scale * l1_units_[side % 2] * sign);
        return;
      }
      const T inverse_sum = 1 / own.sum;
      for (int bin = 0; bin < bins_; ++bin) {
        const T probability = exponential(output(side * bins_ + bin) - own.peak) * inverse_sum;
        const T of_box = by_distance[side] * (Scalar(bin) - own.distance) * probability;
        write(side * bins_ + bin, of_box + side_scale * (probability - wanted_share(side, bin)));
      }
    });
  }

 private:
  // Unrolled, so that a GPU keeps the arrays in registers.
  template <class Visit>
  FASTDET_INLINE static void for_each_side(Visit visit) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int side = 0; side < 4; ++side) visit(side);
  }

  FASTDET_INLINE static T l1_unit(T stride, Scalar image_side) {
    return image_side > 0 ? stride / image_side : T{} + 1;
  }

  FASTDET_INLINE MeasuredBox<T> predicted() const {
    return measure_for_ciou<T>({-sides_[0].distance, -sides_[1].distance, sides_[2].distance, sides_[3].distance});
  }

  FASTDET_INLINE MeasuredBox<T> truth() const {
    return measure_for_ciou<T>({-wanted_[0], -wanted_[1], wanted_[2], wanted_[3]});
  }

  // A tent around the true distance, which is 0 at all but its two nearest bins.
  FASTDET_INLINE T wanted_share(int side, int bin) const {
    const T last = T{} + (Scalar(bins_ - 1) - Scalar(kBinMargin));
    const T offset = at_most(at_least(wanted_[side], T{}), last) - Scalar(bin);
    return at_least(1 - at_least(offset, -offset), T{});
  }

  int bins_;
  T wanted_[4], l1_units_[2];
  Side<T> sides_[4];
};

}  // namespace fastdet
