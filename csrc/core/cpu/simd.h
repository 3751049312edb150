// Vectors as wide as the instruction set, in GCC/Clang vector extensions. Intrinsics appear only here, for the few
// operations that the extensions cannot express.
#pragma once

#ifdef __AVX2__
// GCC 12 warns about the lanes that its own intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include <utility>

#include "core/cpu/kernel.h"

#ifdef __AVX512F__
#define FASTDET_VECTOR_BYTES 64
#define FASTDET_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define FASTDET_VECTOR_BYTES 32
#define FASTDET_X86(name) _mm256_##name
#else
#define FASTDET_VECTOR_BYTES 16
#define FASTDET_X86(name) _mm_##name
#endif

namespace fastdet::FASTDET_ISA {

template <class Element, int Count>
struct VectorOf {
  typedef Element type __attribute__((vector_size(Count * sizeof(Element))));
};
template <class Element, int Count>
using Vector = typename VectorOf<Element, Count>::type;

template <class T>
constexpr int kLanes = FASTDET_VECTOR_BYTES / sizeof(T);
template <class T>
using Lanes = Vector<T, kLanes<T>>;

// Signed integers as wide as T. A comparison of Lanes<T> gives Integers<T>: -1 where it holds, else 0.
template <class T>
using Integer = std::make_signed_t<OrderKey<T>>;
template <class T>
using Integers = Lanes<Integer<T>>;

template <class V>
using ElementOf = std::remove_cvref_t<decltype(V{}[0])>;

template <class T>
constexpr T kInfinity = T(__builtin_inf());

template <class T>
FASTDET_INLINE Lanes<T> broadcast(T value) {
  return value - Lanes<T>{};  // adding zeros would turn -0 into 0
}

template <class T, int Count = kLanes<T>>
FASTDET_INLINE Vector<T, Count> load(const T* source) {
  Vector<T, Count> vector;
  memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class V>
FASTDET_INLINE void store(ElementOf<V>* destination, V vector) {
  memcpy(destination, &vector, sizeof vector);
}

// These two touch only the first `count` elements, if that is less than a vector. Other lanes load as 0.
template <class T, int Count = kLanes<T>>
FASTDET_INLINE Vector<T, Count> load_first(const T* source, int64_t count) {
  if (count >= Count) return load<T, Count>(source);
  T padded[Count] = {};
  memcpy(padded, source, count * sizeof(T));
  return load<T, Count>(padded);
}

template <class V>
FASTDET_INLINE void store_first(ElementOf<V>* destination, V vector, int64_t count) {
  if (count * sizeof vector[0] >= sizeof vector) return store(destination, vector);
  const V copy = vector;
  memcpy(destination, &copy, count * sizeof vector[0]);
}

// first, first + 1, first + 2, ...
template <class T>
FASTDET_INLINE Lanes<T> counting_from(int64_t first) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>)
             FASTDET_LAMBDA { return Lanes<T>{Lane...} + T(first); }(std::make_integer_sequence<int, kLanes<T>>{});
}

// Lane i of the result is lane `Source(i)` of a and b laid end to end.
template <auto Source, class V>
FASTDET_INLINE V shuffle(V a, V b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) FASTDET_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Source(Lane)...);
#else
    return __builtin_shuffle(a, b, Integers<ElementOf<V>>{std::integral_constant<int, Source(Lane)>::value...});
#endif
  }(std::make_integer_sequence<int, kLanes<ElementOf<V>>>{});
}

// A set of lanes, one bit each.
using LaneSet = uint32_t;

template <class T>
FASTDET_INLINE LaneSet first_lanes(int64_t count) {
  return (LaneSet(1) << at_most<int64_t>(count, kLanes<T>)) - 1;
}

FASTDET_INLINE int size_of(LaneSet lanes) {
#if FASTDET_VECTOR_BYTES == 16
  // Baseline x86 has no instruction for it. The constant is a table, with a hex digit for each of the 16 sets.
  return (0x4332322132212110 >> (4 * lanes)) & 7;
#else
  return __builtin_popcount(lanes);
#endif
}

// `lanes &= lanes - 1` removes this lane from the set, and `lanes & -lanes` keeps only it.
FASTDET_INLINE int lowest_of(LaneSet lanes) { return __builtin_ctz(lanes); }

// The lanes in which a comparison holds.
template <class Mask>
FASTDET_INLINE LaneSet lanes_where(Mask mask) {
  [[maybe_unused]] constexpr bool kNarrow = sizeof mask[0] == 4;
#ifdef __AVX512F__
  return kNarrow ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__SSE2__)
  return kNarrow ? FASTDET_X86(movemask_ps)(Lanes<float>(mask)) : FASTDET_X86(movemask_pd)(Lanes<double>(mask));
#else
  LaneSet lanes = 0;
  for (int lane = 0; lane < kLanes<ElementOf<Mask>>; ++lane) lanes |= mask[lane] & (1 << lane);
  return lanes;
#endif
}

#if FASTDET_VECTOR_BYTES == 32
// For each set of lanes, the numbers of their 32-bit words, a byte each.
template <int WordsPerLane>
struct PackingOrders {
  uint64_t orders[1 << (8 / WordsPerLane)] = {};
  constexpr PackingOrders() {
    for (int lanes = 0; lanes < 1 << (8 / WordsPerLane); ++lanes) {
      for (int word = 7; word >= 0; --word) {
        if (lanes >> (word / WordsPerLane) & 1) orders[lanes] = orders[lanes] << 8 | word;
      }
    }
  }
};
#endif

// Writes the chosen lanes side by side. It may overwrite a whole vector's room.
//
//   vector  a b c d
//   lanes   0 1 0 1
//   stored  b d ? ?
template <class V>
FASTDET_INLINE void store_packed(ElementOf<V>* destination, V vector, LaneSet lanes) {
#ifdef __AVX512F__
  store(destination, V(sizeof vector[0] == 4 ? _mm512_mask_compress_epi32(__m512i(vector), lanes, __m512i(vector))
                                             : _mm512_mask_compress_epi64(__m512i(vector), lanes, __m512i(vector))));
#elif defined(__AVX2__)
  static constexpr PackingOrders<sizeof vector[0] / 4> kTable;
  const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kTable.orders[lanes]));
  store(destination, V(_mm256_permutevar8x32_epi32(__m256i(vector), order)));
#else
  for (int lane = 0; lane < kLanes<ElementOf<V>>; ++lane) {
    *destination = vector[lane];
    destination += lanes >> lane & 1;
  }
#endif
}

// A vector of 32-bit lanes from its groups of four, `quad(0)`, `quad(1)`, ...
template <class Quad>
FASTDET_INLINE Lanes<float> join_quads(Quad quad) {
#ifdef __AVX512F__
  const __m512 two = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(two, quad(2), 2), quad(3), 3);
#elif defined(__AVX2__)
  return _mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(1), 1);
#else
  return quad(0);
#endif
}

// Zero-extends as many 8-bit or 16-bit integers as there are lanes of T.
template <class T, class Narrow>
FASTDET_INLINE Integers<T> widen(Vector<Narrow, kLanes<T>> narrow) {
#ifdef __AVX2__  // GCC would go lane by lane, or half by half
  if constexpr (sizeof(T) == 4) {
    if constexpr (sizeof(Narrow) == 2) {
      return Integers<T>(FASTDET_X86(cvtepu16_epi32)(Vector<long long, sizeof narrow / 8>(narrow)));
    } else {
      __m128i bytes = {};
      memcpy(&bytes, &narrow, sizeof narrow);
      return Integers<T>(FASTDET_X86(cvtepu8_epi32)(bytes));
    }
  }
#endif
  return __builtin_convertvector(narrow, Integers<T>);
}

// A vector of doubles from an array of floats or doubles.
template <class T>
FASTDET_INLINE Lanes<double> load_doubles(const T* source) {
#ifdef __AVX2__  // GCC would go half by half
  if constexpr (sizeof(T) == 4) return FASTDET_X86(cvtps_pd)(load<T, kLanes<double>>(source));
#endif
  return __builtin_convertvector(load<T, kLanes<double>>(source), Lanes<double>);
}

// Combines all the lanes: each with its neighbour, then with the lane 2 away, and so on.
//
//   a b c d  ->  ab ab cd cd  ->  abcd abcd abcd abcd
template <int Distance = 1, class V, class Combine>
FASTDET_INLINE ElementOf<V> fold(V vector, Combine combine) {
  if constexpr (Distance == kLanes<ElementOf<V>>) {
    return vector[0];
  } else {
    return fold<2 * Distance>(combine(vector, shuffle<[](int lane) { return lane ^ Distance; }>(vector, vector)),
                              combine);
  }
}

}  // namespace fastdet::FASTDET_ISA

#ifdef __SSE2__
// One instruction each, with the same treatment of NaN. GCC would compare and blend.
namespace fastdet {
#define FASTDET_CLAMP(name, T, instruction)                                                             \
  template <>                                                                                           \
  FASTDET_INLINE FASTDET_ISA::Lanes<T> name(FASTDET_ISA::Lanes<T> value, FASTDET_ISA::Lanes<T> bound) { \
    return FASTDET_X86(instruction)(bound, value);                                                      \
  }
FASTDET_CLAMP(at_least, float, max_ps)
FASTDET_CLAMP(at_least, double, max_pd)
FASTDET_CLAMP(at_most, float, min_ps)
FASTDET_CLAMP(at_most, double, min_pd)
#undef FASTDET_CLAMP
}  // namespace fastdet
#endif

namespace fastdet::FASTDET_ISA {

template <class V>
FASTDET_INLINE ElementOf<V> highest_lane(V vector) {
  return fold(vector, [](V a, V b) FASTDET_LAMBDA { return at_least(a, b); });
}

template <class V>
FASTDET_INLINE ElementOf<V> lane_sum(V vector) {
  return fold(vector, [](V a, V b) FASTDET_LAMBDA { return a + b; });
}

template <class V>
FASTDET_INLINE ElementOf<V> lowest_lane(V vector) {
  return fold(vector, [](V a, V b) FASTDET_LAMBDA { return at_most(a, b); });
}

}  // namespace fastdet::FASTDET_ISA
