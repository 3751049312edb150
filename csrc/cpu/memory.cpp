#include <sys/mman.h>

#include <cstdlib>
#include <new>

#include "runtime.h"

namespace fastdet::runtime {

// Aligned by hand, because glibc's aligned allocation bypasses its thread cache and costs several times as much.
void* allocate(size_t bytes) {
  void* block = std::malloc(bytes + kLineBytes);
  if (!block) throw std::bad_alloc();
  void** aligned = reinterpret_cast<void**>((reinterpret_cast<uintptr_t>(block) + kLineBytes) & ~(kLineBytes - 1));
  aligned[-1] = block;
  prefer_huge_pages(aligned, bytes);
  return aligned;
}

void release(void* memory) noexcept { std::free(static_cast<void**>(memory)[-1]); }

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1), last = (start + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // only a hint, so a refusal is fine
#endif
}

}  // namespace fastdet::runtime
