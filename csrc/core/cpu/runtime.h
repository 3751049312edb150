// What the kernels need from outside: memory and threads. These functions are built once, for the baseline.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/cpu/instruction_sets.h"

namespace fastdet::runtime {

// The one whose kernels are to run.
InstructionSet instruction_set();

// A cache line, which is also the widest vector.
constexpr size_t kLineBytes = 64;

// Aligned to a line. Throws an error that says "out of memory".
void* allocate(size_t bytes);
void release(void* memory) noexcept;

// Call before the first write to a large array: one fault then maps 2 MB, not 4 kB.
void prefer_huge_pages(void* memory, size_t bytes);

// Splits 0..count among the threads, in pieces of at least `grain`. Rethrows a piece's exception once all have ended.
using Piece = void (*)(const void* context, int64_t begin, int64_t end);
void run_in_parallel(int64_t count, int64_t grain, Piece piece, const void* context);

}  // namespace fastdet::runtime
