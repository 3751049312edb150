// Wide loads and stores of boxes, and cheap tests that spare most IoU divisions.
#pragma once

#include "collectives.cuh"

namespace fastdet::cuda {

// Inputs arrive aligned to this, so that a box moves in one instruction.
constexpr size_t kVectorBytes = 16;

template <class Value>
struct alignas(sizeof(Value) < kVectorBytes ? sizeof(Value) : kVectorBytes) Aligned {
  Value value;
};

template <class Value>
__device__ inline Value load(const Value* source) {
  const Aligned<Value> whole = *reinterpret_cast<const Aligned<Value>*>(source);
  return whole.value;
}

template <class Value>
__device__ inline void store(Value* target, const Value& value) {
  *reinterpret_cast<Aligned<Value>*>(target) = Aligned<Value>{value};
}

template <class T, class S>
__device__ inline Centred<T> load_offsets(const S* offsets, int64_t row) {
  const Centred<S> stored = load(reinterpret_cast<const Centred<S>*>(offsets) + row);
  return {T(stored.x), T(stored.y), T(stored.w), T(stored.h)};
}

// Stands in for a box that must affect no other: it is not finite and touches nothing.
template <class T>
__device__ inline Box<T> nowhere() {
  return {T(INFINITY), T(INFINITY), -T(INFINITY), -T(INFINITY)};
}

template <class T>
__device__ inline bool touch(const Box<T>& a, const Box<T>& b) {
  return (a.x1 <= b.x2) & (b.x1 <= a.x2) & (a.y1 <= b.y2) & (b.y1 <= a.y2);
}

// `iou` without dividing zero, for which the hardware's IEEE division takes its slow path.
template <class T>
__device__ inline T sparse_iou(const Box<T>& a, T area_a, const Box<T>& b, T area_b) {
  return intersection(a, b) > 0 ? iou(a, area_a, b, area_b) : T(0);
}

// A box, ready for many tests of whether a rival suppresses it.
template <class T>
struct Suppressible {
  // An IoU above t needs a rival to cover t of the box's width and height, so to `touch` its core: the box with each
  // edge moved in by t of its size. The edges may cross. The slack and the floor keep this true under rounding.
  static constexpr double kSlack = 0.99, kSmallestReliableArea = 1e-30;

  __device__ Suppressible(const Box<T>& whole, T iou_threshold)
      : box(whole), size(area(whole)), threshold(iou_threshold) {
    const T share = threshold * size > T(kSmallestReliableArea) ? threshold * T(kSlack) : T(0);
    const T x = share * (box.x2 - box.x1), y = share * (box.y2 - box.y1);
    core = {box.x1 + x, box.y1 + y, box.x2 - x, box.y2 - y};
  }

  __device__ bool may_yield_to(const Box<T>& rival) const { return touch(core, rival); }
  __device__ bool yields_to(const Box<T>& rival) const { return sparse_iou(rival, area(rival), box, size) > threshold; }

  Box<T> box, core;
  T size, threshold;
};

}  // namespace fastdet::cuda
