// Greedy suppression of boxes that are already ranked, shared by nms and the detection operators.
#pragma once

#include "core/cpu/kernel.h"

namespace fastdet::FASTDET_ISA {

// `ranked` lists rows of `boxes` and of `groups`, which may have no data, best first. It is cut down to the first
// `limit` that survive, and their number is returned.
template <class T>
int64_t suppress(Strided<const T, 2> boxes, Strided<const int64_t, 1> groups, uint32_t* ranked, int64_t count,
                 OverlapLimit<T> most, int64_t limit);

}  // namespace fastdet::FASTDET_ISA
