// Losses that compare two arrays of one shape item by item, where an item is a number or a box. Each backend has one
// driver, which reads any layout, reduces in a fixed order and writes the gradients. A loss brings only its formula:
//
//   struct Formula {
//     using Scalar = T;
//     static constexpr int kWidth = 1;  // or 4, if an Item is a Box<V>
//     template <class V> V loss(Item first, Item second) const;
//     template <class V> auto gradients(Item first, Item second, V upstream) const;  // has `first` and `second`
//   };
//
// V is a scalar or lanes. A kernel file includes its backend's driver and ends with FASTDET_ELEMENTWISE_KERNELS.
#pragma once

#include "core/problem.h"

namespace fastdet {

enum class Reduction { kNone, kMean, kSum };

// The two arrays often differ in this, so it is not part of the problem's type.
enum class Storage { kComputeType, kHalf, kBFloat16 };

// Calls `function` with a value of the storage type.
template <class T, class Function>
FASTDET_INLINE auto with_storage(Storage storage, Function function) {
  if constexpr (std::is_same_v<T, float>) {
    if (storage == Storage::kHalf) return function(Half{});
    if (storage == Storage::kBFloat16) return function(BFloat16{});
  }
  return function(T{});
}

// An array [images, rows, columns] whose values are numbered in that order. A contiguous array is one long row.
struct Operand {
  const void* data;
  Storage storage;
  int64_t rows, columns, strides[3];

  struct Position {
    int64_t image, row, column;
  };

  FASTDET_INLINE Position position_of(int64_t index) const {
    if (index < columns) return {0, 0, index};
    const int64_t line = index / columns, image = line / rows;
    return {image, line - image * rows, index - line * columns};
  }

  FASTDET_INLINE Position next_row(const Position& position) const {
    return position.row + 1 < rows ? Position{position.image, position.row + 1, 0} : Position{position.image + 1, 0, 0};
  }

  template <class S>
  FASTDET_INLINE const S* address(const Position& position) const {
    return static_cast<const S*>(data) +
           (position.image * strides[0] + position.row * strides[1] + position.column * strides[2]);
  }

  // Whether this many values lie side by side from there on.
  FASTDET_INLINE bool is_run(const Position& position, int64_t count) const {
    return strides[2] == 1 && position.column + count <= columns;
  }
};

template <class Formula>
struct Comparison {
  Formula formula;
  int64_t items;
  Operand first, second;
  Reduction reduction;

  // The mean of no items is 0.
  FASTDET_INLINE double divisor() const { return reduction == Reduction::kMean && items > 0 ? double(items) : 1; }
};

// `run` is called even for no items.
template <class Formula>
struct ElementwiseLoss : Comparison<Formula> {
  typename Formula::Scalar* result;  // [items], or one number
};

template <class Formula>
struct ElementwiseBackward : Comparison<Formula> {
  Operand upstream;  // [items]
  // Contiguous, in their operands' storage types. The second may be null.
  void *first_gradient, *second_gradient;
};

#define FASTDET_ELEMENTWISE_KERNELS(Formula)          \
  FASTDET_KERNEL(ElementwiseLoss<Formula<float>>)     \
  FASTDET_KERNEL(ElementwiseLoss<Formula<double>>)    \
  FASTDET_KERNEL(ElementwiseBackward<Formula<float>>) \
  FASTDET_KERNEL(ElementwiseBackward<Formula<double>>)

}  // namespace fastdet
