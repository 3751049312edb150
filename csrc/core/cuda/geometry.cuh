// Wide loads and stores of boxes, and cheap tests that spare most IoU divisions.
#pragma once

#include "core/cuda/collectives.cuh"

namespace fastdet::cuda {

// A box moves in one instruction if it is aligned to this, as outputs, scratch memory and most inputs are.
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

// Whether every row of four values is one aligned load.
template <class S, int Rank>
FASTDET_INLINE bool has_aligned_rows(const Strided<const S, Rank>& rows) {
  uint64_t offsets = reinterpret_cast<uintptr_t>(rows.data);
  for (int axis = 0; axis < Rank - 1; ++axis) offsets |= rows.strides[axis] * sizeof(S);
  return rows.strides[Rank - 1] == 1 && offsets % alignof(Aligned<Box<S>>) == 0;
}

// A row of a matrix with four columns, as a Box<T> or a Centred<T>. All threads that share the matrix branch alike.
template <template <class> class Row, class T, class S>
__device__ inline Row<T> load_row(Strided<const S, 2> rows, int64_t row) {
  if (!has_aligned_rows(rows)) return row_as<Row, T>(rows[row]);
  const Box<S> stored = load(reinterpret_cast<const Box<S>*>(rows[row].data));
  return {T(stored.x1), T(stored.y1), T(stored.x2), T(stored.y2)};
}

// A row of `matrices [batch, rows, columns]`, counted through all the images. Most layouts need no division.
template <class S>
__device__ inline Strided<S, 1> flat_row(const Strided<S, 3>& matrices, int64_t rows, int64_t row) {
  return matrices.strides[0] == rows * matrices.strides[1] ? matrices[0][row] : matrices[row / rows][row % rows];
}

// Stands in for a box that must affect no other: it is not finite and touches nothing.
template <class T>
__device__ inline Box<T> nowhere() {
  return {T(INFINITY), T(INFINITY), -T(INFINITY), -T(INFINITY)};
}

// The smallest box around both.
template <class T>
__device__ inline Box<T> hull_of(const Box<T>& a, const Box<T>& b) {
  return {smaller(a.x1, b.x1), smaller(a.y1, b.y1), larger(a.x2, b.x2), larger(a.y2, b.y2)};
}

template <class T>
__device__ inline Box<T> warp_hull(const Box<T>& box) {
  return warp_reduce(box, [](const Box<T>& a, const Box<T>& b) { return hull_of(a, b); });
}

template <class T>
__device__ inline bool touch(const Box<T>& a, const Box<T>& b) {
  return (a.x1 <= b.x2) & (b.x1 <= a.x2) & (a.y1 <= b.y2) & (b.y1 <= a.y2);
}

// A box, ready for many tests of whether another suppresses it.
template <class T>
struct NmsBox {
  // An IoU above t needs the other to cover t of the box's width and height, so to `touch` its core: the box with each
  // edge moved in by t of its size. The edges may cross. The slack and the floor keep this true under rounding.
  static constexpr double kSlack = 0.99, kSmallestReliableArea = 1e-30;

  __device__ NmsBox(const Box<T>& whole, OverlapLimit<T> most) : box(whole), size(area(whole)), limit(most) {
    const bool has_core = !limit.over_smaller && limit.threshold * size > T(kSmallestReliableArea);
    const T share = has_core ? limit.threshold * T(kSlack) : T(0);
    const T x = share * (box.x2 - box.x1), y = share * (box.y2 - box.y1);
    core = {box.x1 + x, box.y1 + y, box.x2 - x, box.y2 - y};
  }

  __device__ bool may_be_suppressed_by(const Box<T>& other) const { return touch(core, other); }
  __device__ bool is_suppressed_by(const Box<T>& other) const {
    // IEEE division takes its slow path for 0.
    return signed_intersection(other, box) > 0 &&
           signed_overlap(other, area(other), box, size, limit.over_smaller) > limit.threshold;
  }

  Box<T> box, core;
  T size;
  OverlapLimit<T> limit;
};

}  // namespace fastdet::cuda
