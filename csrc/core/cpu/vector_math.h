// exp, log and conversions on whole vectors. Only IEEE operations are used, unfused, so that every instruction set
// gives the same bits. exp and log are within two units in the last place.
#pragma once

#include "core/cpu/simd.h"

namespace fastdet::FASTDET_ISA {

template <class T>
struct Format {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kFractionBits = kSingle ? 23 : 52;
  static constexpr Integer<T> kBias = kSingle ? 127 : 1023;
  static constexpr T kSmallestNormal = smallest_normal<T>();
  static constexpr T kEpsilon = kSingle ? 0x1p-23 : 0x1p-52;
  // Adding this rounds to an integer, and leaves it in the low bits.
  static constexpr T kRounder = T(1.5) / kEpsilon;
  // log 2 in two parts, of which the first is short enough to multiply by any exponent exactly.
  static constexpr T kLog2High = kSingle ? 0x1.63p-1 : 0x1.62e42feep-1;
  static constexpr T kLog2Low = kSingle ? -2.1219444005469057e-4 : 1.9082149292705877e-10;
};

// coefficient(First) + coefficient(First + 1) x + ... up to coefficient(Last). Taking the terms in pairs halves the
// chain of dependent steps, which limits speed more than their number does.
template <int First, int Last, auto Coefficient, class V>
FASTDET_INLINE V polynomial(V x, V square) {
  constexpr ElementOf<V> kConstant = Coefficient(First), kSlope = Coefficient(First + 1);
  if constexpr (First + 1 == Last) {
    return x * kSlope + kConstant;
  } else {
    return polynomial<First + 2, Last, Coefficient>(x, square) * square + (x * kSlope + kConstant);
  }
}

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }
constexpr double twice_inverse_odd(int n) { return 2.0 / (2 * n + 1); }

// For x up to 64: 2^n exp(r), with r = x - n log 2 within 0.35 of 0, where the Taylor series is short.
template <class T>
FASTDET_INLINE Lanes<T> exp_lanes(Lanes<T> x) {
  using F = Format<T>;
  using Bits = Lanes<OrderKey<T>>;
  // The power is built 2^kLift too high, so that it is a normal number and the last product underflows gradually.
  constexpr int kLift = F::kSingle ? 25 : 55;
  x = at_least(x, broadcast(T(F::kSingle ? -104 : -746)));
  const Lanes<T> rounded = x * T(M_LOG2E) + (F::kRounder + (F::kBias + kLift));
  const Lanes<T> n = rounded - (F::kRounder + (F::kBias + kLift));
  const Lanes<T> r = (x - n * F::kLog2High) - n * F::kLog2Low;
  constexpr auto kLowered = [](int power) { return inverse_factorial(power) / double(int64_t(1) << kLift); };
  constexpr T kOne = kLowered(0);
  const Lanes<T> square = r * r, rest = polynomial<2, F::kSingle ? 7 : 13, kLowered>(r, square) * square;
  return ((rest + r * kOne) + kOne) * Lanes<T>(Bits(rounded) << F::kFractionBits);
}

// For x up to 64: exp(x) by a straight line between powers of 2, which is how floats are laid out anyway. It is exact
// at 0, and elsewhere at most 6.2% too high and 0.003% too low, give or take the smallest normal number. NaN gives
// garbage.
template <class T>
FASTDET_INLINE Lanes<T> rough_exp(Lanes<T> x) {
  using F = Format<T>;
  constexpr int kExponentBits = 8 * sizeof(T) - 1 - F::kFractionBits;
  const Lanes<T> fixed_point =
      at_least(x * T(M_LOG2E), broadcast(T(1 - F::kBias))) + T((1 << kExponentBits) + F::kBias);
  // The sum's fraction bits hold the biased exponent and then its fraction. Shifting them up makes them a float's.
  return Lanes<T>(Lanes<OrderKey<T>>(fixed_point) << kExponentBits & ~OrderKey<T>(0) >> 1);
}

// For normal x above 0, infinity and NaN: n log 2 + log(m), with m within a factor of root 2 of 1, where
// log(m) = 2 atanh((m - 1) / (m + 1)) has a short series.
template <class T>
FASTDET_INLINE Lanes<T> log_lanes(Lanes<T> x) {
  using F = Format<T>;
  using Bits = Lanes<OrderKey<T>>;
  const Bits biased = (Bits(x) + (Bits(broadcast(T(1))) - Bits(broadcast(T(M_SQRT1_2))))) >> F::kFractionBits;
  const Lanes<T> f = Lanes<T>(Bits(x) - ((biased - F::kBias) << F::kFractionBits)) - 1;
  const Lanes<T> n = Lanes<T>(Bits(broadcast(F::kRounder)) + biased) - (F::kRounder + F::kBias);
  const Lanes<T> s = f / (f + 2), square = s * s;
  const Lanes<T> rest = polynomial<1, F::kSingle ? 4 : 10, twice_inverse_odd>(square, square * square) * square;
  const Lanes<T> result = n * F::kLog2High + (f - (s * (f - rest) - n * F::kLog2Low));
  return x < kInfinity<T> ? result : x;
}

// box_math.h's order_key for each lane. A negative value has all its bits flipped, any other only its sign, and NaN
// becomes all ones.
template <class T>
FASTDET_INLINE Lanes<OrderKey<T>> order_keys(Lanes<T> values) {
  using Keys = Lanes<OrderKey<T>>;
  const Lanes<T> unsigned_zeros = values + T(0);
  return (Keys(unsigned_zeros) ^ (Keys(unsigned_zeros < 0) | Keys(broadcast(T(-0.0))))) | Keys(values != values);
}

// Half or BFloat16 values, one in the low bits of each lane, as floats.
template <class S>
FASTDET_INLINE Lanes<float> from_half_bits(Integers<float> lanes) {
  using Bits = Lanes<uint32_t>;
  const Bits bits = Bits(lanes);
  if constexpr (std::is_same_v<S, BFloat16>) return Lanes<float>(bits << 16);
  // Half has 13 fewer fraction bits, and an exponent bias that is 112 lower. Its top exponent, 31, must become 255.
  const Integers<float> size = (lanes & 0x7fff) << 13, normal = size + (112 << 23);
  const Integers<float> subnormal = Integers<float>(Lanes<float>(normal + (1 << 23)) - 0x1p-14f);
  const Integers<float> magnitude = size < (1 << 23) ? subnormal : size < (31 << 23) ? normal : normal + (112 << 23);
  return Lanes<float>(Bits(magnitude) | (bits & 0x8000) << 16);
}

// The reverse, rounding to the nearest, with ties to even.
template <class S>
FASTDET_INLINE Lanes<uint32_t> to_half_bits(Lanes<float> values) {
  using Bits = Lanes<uint32_t>;
  const Bits bits = Bits(values), size = bits & 0x7fffffff, zero = {};
  if constexpr (std::is_same_v<S, BFloat16>) {
    return values != values ? zero + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  const Lanes<float> magnitude = Lanes<float>(size);
  // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
  const Bits subnormal = Bits(magnitude + 0.5f) - Bits(broadcast(0.5f));
  const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits beyond = values != values ? zero + 0x7e00 : zero + 0x7c00;
  return (magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : beyond) | (bits >> 16 & 0x8000);
}

// A vector of T from an array of the storage type S.
template <class T, class S>
FASTDET_INLINE Lanes<T> load_as(const S* source) {
  if constexpr (std::is_same_v<T, S>) {
    return load(source);
  } else {
    return from_half_bits<S>(widen<T, uint16_t>(load<uint16_t, kLanes<T>>(&source->x)));
  }
}

// The reverse.
template <class S, class V>
FASTDET_INLINE void store_as(S* destination, V values) {
  if constexpr (std::is_same_v<ElementOf<V>, S>) {
    store(destination, values);
  } else {
    store(&destination->x, __builtin_convertvector(to_half_bits<S>(values), Vector<uint16_t, kLanes<float>>));
  }
}

// The same for one value. torch's own conversions might be shared between instruction sets.
template <class T, class S>
FASTDET_INLINE T widen_value(const S& value) {
  if constexpr (std::is_same_v<T, S>) {
    return value;
  } else {
    return from_half_bits<S>(Integers<T>{} + value.x)[0];
  }
}

// Writes each of the first `count` lanes, in the storage type, to `address(lane)`.
template <class S, class V, class Address>
FASTDET_INLINE void scatter_as(V values, int count, Address address) {
  if constexpr (std::is_same_v<ElementOf<V>, S>) {
    for (int lane = 0; lane < count; ++lane) *address(lane) = values[lane];
  } else {
    const Lanes<uint32_t> bits = to_half_bits<S>(values);
    for (int lane = 0; lane < count; ++lane) address(lane)->x = bits[lane];
  }
}

}  // namespace fastdet::FASTDET_ISA

namespace fastdet {
#define FASTDET_ON_LANES(name, T, function)                                \
  template <>                                                              \
  FASTDET_INLINE FASTDET_ISA::Lanes<T> name(FASTDET_ISA::Lanes<T> value) { \
    return FASTDET_ISA::function<T>(value);                                \
  }
FASTDET_ON_LANES(exponential, float, exp_lanes)
FASTDET_ON_LANES(exponential, double, exp_lanes)
FASTDET_ON_LANES(logarithm, float, log_lanes)
FASTDET_ON_LANES(logarithm, double, log_lanes)
#undef FASTDET_ON_LANES
}  // namespace fastdet
