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

// log(1000 / 16): the largest exponent that decoding applies.
constexpr double kMaxLogScale = 4.135166556742356;
// The smallest normal float32. Encoding raises size ratios to it, which keeps an empty box finite.
constexpr double kMinSizeRatio = 1.1754943508222875e-38;

template <class T>
struct Box {
  T x1, y1, x2, y2;
};

// A centre and a size: a prior, the offsets from one, or the four slots of a YOLO box.
template <class T>
struct Centred {
  T x, y, w, h;
};

template <class T>
struct Variances {
  T centre, size;
};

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

// Lanes.
template <class T>
FASTDET_INLINE T intersection(const Box<T>& a, const Box<T>& b) {
  return larger(smaller(a.x2, b.x2) - larger(a.x1, b.x1), T{}) * larger(smaller(a.y2, b.y2) - larger(a.y1, b.y1), T{});
}

// Lanes.
template <class T>
FASTDET_INLINE T iou(const Box<T>& a, T area_a, const Box<T>& b, T area_b) {
  const T shared = intersection(a, b);
  const T joint = (area_a + area_b) - shared;
  return joint > T{} ? shared / joint : T{};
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

// Lanes.
template <class T>
FASTDET_INLINE T smooth_l1(T error) {
  const T size = error < 0 ? -error : error;
  return size < 1 ? error * error / 2 : size - 0.5f;
}

// Lanes.
template <class T>
FASTDET_INLINE T smooth_l1_slope(T error) {
  return at_most(at_least(error, T{} - 1), T{} + 1);
}

// How many negatives an image with this many positives mines.
FASTDET_INLINE int64_t negative_quota(int64_t positives, int64_t priors, double ratio) {
  const double wanted = ratio * double(positives > 1 ? positives : 1);
  return wanted < double(priors - positives) ? int64_t(wanted) : priors - positives;
}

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
