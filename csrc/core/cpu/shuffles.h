// The three ways of mixing two vectors' lanes from which transposes are made.
#pragma once

#include "core/cpu/simd.h"

namespace fastdet::FASTDET_ISA {

// Within each group of `Span` lanes: the even or odd lanes of a, then those of b. x86 shuffles within 128 bits
// in one cheap instruction, hence the groups. With 8 lanes, and Odd = 0:
//
//   a         a0 a1 a2 a3 a4 a5 a6 a7
//   b         b0 b1 b2 b3 b4 b5 b6 b7
//   Span = 8  a0 a2 a4 a6 b0 b2 b4 b6
//   Span = 4  a0 a2 b0 b2 a4 a6 b4 b6
template <int Span, int Odd, class V>
FASTDET_INLINE V unzip(V a, V b) {
  return shuffle<[](int lane) {
    const int group_start = lane / Span * Span;
    const int pick = lane % Span * 2 + Odd;  // within a's group and b's, laid end to end
    return group_start + pick % Span + (pick < Span ? 0 : kLanes<ElementOf<V>>);
  }>(a, b);
}

// The reverse: the lanes of the low or high halves of a's and b's groups, alternating. With High = 0:
//
//   Span = 8  a0 b0 a1 b1 a2 b2 a3 b3
//   Span = 4  a0 b0 a1 b1 a4 b4 a5 b5
template <int Span, int High, class V>
FASTDET_INLINE V zip(V a, V b) {
  return shuffle<[](int lane) {
    const int group_start = lane / Span * Span;
    return group_start + (High * Span + lane % Span) / 2 + (lane % 2 ? kLanes<ElementOf<V>> : 0);
  }>(a, b);
}

// With a and b cut into blocks of `Width` lanes: their even or odd blocks, alternating. With Width = 2:
//
//   Odd = 0   a0 a1 b0 b1 a4 a5 b4 b5
//   Odd = 1   a2 a3 b2 b3 a6 a7 b6 b7
template <int Width, int Odd, class V>
FASTDET_INLINE V weave(V a, V b) {
  return shuffle<[](int lane) {
    const int start = lane & Width ? kLanes<ElementOf<V>> : 0;
    return start + (lane & ~Width) + Odd * Width;
  }>(a, b);
}

}  // namespace fastdet::FASTDET_ISA
