// Greedy suppression of boxes that are already ranked, shared by nms and the detection operators.
#pragma once

#include "core/cpu/kernel.h"
#include "ops/suppression/problem.h"

namespace fastdet::FASTDET_ISA {

// Is given one group's rows, best first, and sets `survives[row]` to 1 or 0 for each.
template <class T>
using DecideGroup = void (*)(const Nms<T>& problem, const uint32_t* rows, int64_t count, uint8_t* survives);

// NMS for boxes of another shape: sorts the rows, decides the groups in parallel, and lists the survivors.
template <class T>
void suppress_by_group(const Nms<T>& problem, int64_t cycles_per_box, DecideGroup<T> decide);

// `ranked` lists rows of `boxes` and of `groups`, which may have no data, best first. It is cut down to the first
// `limit` that survive, and their number is returned.
template <class T>
int64_t suppress(Strided<const T, 2> boxes, Strided<const int64_t, 1> groups, uint32_t* ranked, int64_t count,
                 OverlapLimit<T> most, int64_t limit);

}  // namespace fastdet::FASTDET_ISA
