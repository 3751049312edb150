// encode_boxes and decode_boxes: their problems and formulas.
#pragma once

#include "core/problem.h"

namespace fastdet {

// log(1000 / 16): the largest exponent that decoding applies.
constexpr double kMaxLogScale = 4.135166556742356;
// The smallest normal float32. Encoding raises size ratios to it, which keeps an empty box finite.
constexpr double kMinSizeRatio = 1.1754943508222875e-38;

template <class T>
struct Variances {
  T centre, size;
};

template <class T>
struct Coding {
  int64_t batch, prior_count;
  Strided<const T, 3> input;   // [batch, prior_count, 4]
  Strided<const T, 2> priors;  // [prior_count, 4]
  Variances<T> variances;
  T* output;  // [batch, prior_count, 4]
};

template <class T>
struct EncodeBoxes : Coding<T> {};

template <class T>
struct DecodeBoxes : Coding<T> {};

// A network's offsets from priors, with their logits, as multibox_loss and ssd_detect take them.
template <class T, class S>
struct SsdOutputs {
  int64_t batch, prior_count, columns;  // columns: the classes and, first, the background
  Strided<const S, 3> offsets;          // [batch, prior_count, 4]
  Strided<const S, 3> logits;           // [batch, prior_count, columns]
  Strided<const T, 2> priors;           // [prior_count, 4]
  Variances<T> variances;
};

// Each formula comes in two steps, which the CPU kernels interleave. All accept lanes.

// The centre's offsets, and the ratios of the sizes.
template <class T, class Scalar>
FASTDET_INLINE Centred<T> relative_to_prior(const Box<T>& box, const Centred<T>& prior, Variances<Scalar> variances) {
  return {((box.x1 + box.x2) / 2 - prior.x) / (variances.centre * prior.w),
          ((box.y1 + box.y2) / 2 - prior.y) / (variances.centre * prior.h), (box.x2 - box.x1) / prior.w,
          (box.y2 - box.y1) / prior.h};
}

template <class T, class Scalar>
FASTDET_INLINE T encode_ratio(T ratio, Variances<Scalar> variances) {
  return logarithm(at_least(ratio, T{} + Scalar(kMinSizeRatio))) * (1 / variances.size);
}

template <class T, class Scalar>
FASTDET_INLINE Centred<T> encode(const Box<T>& box, const Centred<T>& prior, Variances<Scalar> variances) {
  const Centred<T> relative = relative_to_prior(box, prior, variances);
  return {relative.x, relative.y, encode_ratio(relative.w, variances), encode_ratio(relative.h, variances)};
}

template <class T, class Scalar>
FASTDET_INLINE T decode_ratio(T offset, Variances<Scalar> variances) {
  return exponential(at_most(offset * variances.size, T{} + Scalar(kMaxLogScale)));
}

// The reverse of `relative_to_prior`.
template <class T, class Scalar>
FASTDET_INLINE Box<T> absolute_box(const Centred<T>& relative, const Centred<T>& prior, Variances<Scalar> variances) {
  return corners<T>({prior.x + relative.x * variances.centre * prior.w,
                     prior.y + relative.y * variances.centre * prior.h, prior.w * relative.w, prior.h * relative.h});
}

template <class T, class Scalar>
FASTDET_INLINE Box<T> decode(const Centred<T>& offsets, const Centred<T>& prior, Variances<Scalar> variances) {
  return absolute_box<T>({offsets.x, offsets.y, decode_ratio(offsets.w, variances), decode_ratio(offsets.h, variances)},
                         prior, variances);
}

}  // namespace fastdet
