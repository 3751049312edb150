// A view of an array with any strides, through which kernels read a tensor where it lies.
#pragma once

#include "core/box_math.h"

namespace fastdet {

// `view[image][row][column]` is an element, and fewer indices give a view of lower rank. Sizes are kept elsewhere.
//
// Strides count elements, and may be 0. For scores [batch, rows, classes]:
//
//   contiguous                           {rows * classes, classes, 1}
//   outputs[..., 4:]                     {rows * (4 + classes), 4 + classes, 1}
//   channels first, as outputs[:, 4:].mT {(4 + classes) * rows, 1, rows}
template <class Element, int Rank>
struct Strided {
  Element* data;
  int64_t strides[Rank];

  FASTDET_INLINE decltype(auto) operator[](int64_t index) const {
    if constexpr (Rank == 1) {
      return data[index * strides[0]];
    } else {
      Strided<Element, Rank - 1> part{data + index * strides[0], {}};
      for (int axis = 1; axis < Rank; ++axis) part.strides[axis - 1] = strides[axis];
      return part;
    }
  }

  // As `view[first:]` in Python.
  FASTDET_INLINE Strided from(int64_t first) const {
    Strided rest = *this;
    rest.data += first * strides[0];
    return rest;
  }
};

// The first four values, as a Box<T> or a Centred<T>.
template <template <class> class Row, class T, class S>
FASTDET_INLINE Row<T> row_as(Strided<const S, 1> values) {
  return {T(values[0]), T(values[1]), T(values[2]), T(values[3])};
}

// An array of Box or Centred, as a matrix with four columns.
template <template <class> class Row, class T>
FASTDET_INLINE Strided<const T, 2> as_matrix(const Row<T>* rows) {
  return {reinterpret_cast<const T*>(rows), {4, 1}};
}

}  // namespace fastdet
