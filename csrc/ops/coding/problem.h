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

// Lanes.
template <class T, class Scalar>
FASTDET_INLINE Centred<T> encode(const Box<T>& box, const Centred<T>& prior, Variances<Scalar> variances) {
  const T least = T{} + Scalar(kMinSizeRatio);
  return {((box.x1 + box.x2) / 2 - prior.x) / (variances.centre * prior.w),
          ((box.y1 + box.y2) / 2 - prior.y) / (variances.centre * prior.h),
          logarithm(at_least((box.x2 - box.x1) / prior.w, least)) / variances.size,
          logarithm(at_least((box.y2 - box.y1) / prior.h, least)) / variances.size};
}

// Lanes.
template <class T, class Scalar>
FASTDET_INLINE Box<T> decode(const Centred<T>& offsets, const Centred<T>& prior, Variances<Scalar> variances) {
  const T most = T{} + Scalar(kMaxLogScale);
  return corners<T>({prior.x + offsets.x * variances.centre * prior.w, prior.y + offsets.y * variances.centre * prior.h,
                     prior.w * exponential(at_most(offsets.w * variances.size, most)),
                     prior.h * exponential(at_most(offsets.h * variances.size, most))});
}

}  // namespace fastdet
