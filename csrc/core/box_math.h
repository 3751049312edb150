// The arithmetic that the CPU and CUDA kernels share, so that both give one answer.
//
// Build with contraction off: a fused multiply-add changes the last bit of an IoU. Functions marked "lanes" also
// accept GCC/Clang vector types as T.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

// Always inlined, so that no copy built for one instruction set is linked into another's code.
#ifdef __CUDACC__
#define FASTDET_INLINE __host__ __device__ __forceinline__
#else
#define FASTDET_INLINE inline __attribute__((always_inline))
#endif

namespace fastdet {

template <class T>
struct Box {
  T x1, y1, x2, y2;
};

// A centre and a size: a prior, the offsets from one, or the four slots of a YOLO box.
template <class T>
struct Centred {
  T x, y, w, h;
};

template <class T, bool = std::is_arithmetic_v<T>>
struct ScalarType {
  using type = T;
};
template <class T>
struct ScalarType<T, false> {
  using type = std::remove_cvref_t<decltype(T{}[0])>;
};
// The type of a lane, or of a scalar itself.
template <class T>
using ScalarOf = typename ScalarType<T>::type;

template <class T>
FASTDET_INLINE constexpr T smallest_normal() {
  return T(sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022);
}

FASTDET_INLINE int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
FASTDET_INLINE int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

// The CPU kernels specialise these two for their vector types.
template <class T>
FASTDET_INLINE T exponential(T value);
template <class T>
FASTDET_INLINE T logarithm(T value);

FASTDET_INLINE float exponential(float value) { return expf(value); }
FASTDET_INLINE double exponential(double value) { return exp(value); }
FASTDET_INLINE float logarithm(float value) { return logf(value); }
FASTDET_INLINE double logarithm(double value) { return log(value); }
FASTDET_INLINE float square_root(float value) { return sqrtf(value); }
FASTDET_INLINE double square_root(double value) { return sqrt(value); }

// Lanes. A NaN in `value` passes through, as in torch.clamp.
template <class T>
FASTDET_INLINE T at_least(T value, T bound) {
  return value < bound ? bound : value;
}

template <class T>
FASTDET_INLINE T at_most(T value, T bound) {
  return value > bound ? bound : value;
}

// Lanes. What a NaN gives is unspecified, which lets a GPU use one instruction.
template <class T>
FASTDET_INLINE T larger(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_floating_point_v<T>) return fmax(a, b);
#endif
  return at_least(a, b);
}

template <class T>
FASTDET_INLINE T smaller(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_floating_point_v<T>) return fmin(a, b);
#endif
  return at_most(a, b);
}

// Lanes. 0 if all coordinates are finite, else NaN.
template <class T>
FASTDET_INLINE T nan_unless_finite(const Box<T>& box) {
  return ((box.x1 - box.x1) + (box.y1 - box.y1)) + ((box.x2 - box.x2) + (box.y2 - box.y2));
}

template <class T>
FASTDET_INLINE bool is_finite(const Box<T>& box) {
  return nan_unless_finite(box) == 0;
}

// Lanes. NaN for a box that is not finite, which makes every IoU with it 0.
template <class T>
FASTDET_INLINE T area(const Box<T>& box) {
  return at_least(box.x2 - box.x1, T{}) * at_least(box.y2 - box.y1, T{}) + nan_unless_finite(box);
}

// Lanes. The area that two boxes share. If they are apart it is 0 or negative, which saves one clamp.
template <class T>
FASTDET_INLINE T signed_intersection(const Box<T>& a, const Box<T>& b) {
  return larger(smaller(a.x2, b.x2) - larger(a.x1, b.x1), T{}) * (smaller(a.y2, b.y2) - larger(a.y1, b.y1));
}

// Lanes.
template <class T>
FASTDET_INLINE T intersection_over_union(T intersection, T area_a, T area_b) {
  return intersection / ((area_a + area_b) - intersection);
}

// Lanes. The IoU wherever that is above 0, and otherwise at most 0, or NaN. That is enough to compare with a threshold.
template <class T>
FASTDET_INLINE T signed_iou(const Box<T>& a, T area_a, const Box<T>& b, T area_b) {
  return intersection_over_union(signed_intersection(a, b), area_a, area_b);
}

// Lanes.
template <class T>
FASTDET_INLINE T iou(const Box<T>& a, T area_a, const Box<T>& b, T area_b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (!(signed_intersection(a, b) > 0)) return 0;  // a GPU's IEEE division takes its slow path for 0
  }
  return at_least(T{}, signed_iou(a, area_a, b, area_b));  // in this order, NaN gives 0
}

// When one box suppresses another.
template <class T>
struct OverlapLimit {
  T threshold;                // in 0..1
  bool over_smaller = false;  // divides the intersection by the smaller area, and not by the union
};

// Lanes. `signed_iou`, or the same over the smaller area. Either is NaN or at most 0 unless both areas are finite.
template <class T>
FASTDET_INLINE T signed_overlap(const Box<T>& a, T area_a, const Box<T>& b, T area_b, bool over_smaller) {
  if (!over_smaller) return signed_iou(a, area_a, b, area_b);
  return signed_intersection(a, b) / (smaller(area_a, area_b) + ((area_a - area_a) + (area_b - area_b)));
}

// Lanes.
template <class T>
FASTDET_INLINE Box<T> corners(const Centred<T>& box) {
  return {box.x - box.w / 2, box.y - box.h / 2, box.x + box.w / 2, box.y + box.h / 2};
}

// Whether a truth counts: it is not padding, empty, inverted or non-finite.
template <class T>
FASTDET_INLINE bool is_object(const Box<T>& box, int64_t label) {
  return label >= 0 && box.x2 > box.x1 && box.y2 > box.y1 && is_finite(box);
}

FASTDET_INLINE bool is_bad_label(int64_t label, int64_t classes) { return label < -1 || label >= classes; }

template <class T>
using OrderKey = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// An integer above 0 that sorts as the value does. -0 equals 0, and NaN ranks highest.
template <class T>
FASTDET_INLINE OrderKey<T> order_key(T value) {
  using Key = OrderKey<T>;
  constexpr Key kSign = Key(1) << (8 * sizeof(T) - 1);
  value += T(0);
  Key bits;
  memcpy(&bits, &value, sizeof(T));
  return value != value ? ~Key(0) : (bits & kSign) ? ~bits : bits | kSign;
}

template <class T>
FASTDET_INLINE T from_order_key(OrderKey<T> key) {
  constexpr OrderKey<T> kSign = OrderKey<T>(1) << (8 * sizeof(T) - 1);
  key = (key & kSign) ? key ^ kSign : ~key;
  T value;
  memcpy(&value, &key, sizeof(T));
  return value;
}

}  // namespace fastdet
