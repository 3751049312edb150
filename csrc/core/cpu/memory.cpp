// Working memory. malloc hands large freed blocks back to the system, and faulting them in again can take longer than
// the kernel that uses them. So each thread keeps its last few. It keeps some small ones too, as a small call
// would otherwise spend a tenth of its time in malloc.
#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "core/cpu/runtime.h"

namespace fastdet::runtime {
namespace {

constexpr size_t kMostSmallBytes = 32 << 10;
constexpr size_t kMostKeptBytes = 16 << 20;  // in all, for one thread: enough for nms on 200,000 boxes
constexpr int kMostKeptBlocks = 24;

// It lies just before the aligned memory.
struct Block {
  void* start;
  size_t bytes;
};

class KeptBlocks {
 public:
  ~KeptBlocks() {
    while (count_ > 0) std::free(remove(0)->start);
  }

  // The newest block that fits without wasting half of itself, or null.
  Block* take(size_t bytes) {
    for (int index = count_; index-- > 0;) {
      if (blocks_[index]->bytes >= bytes && blocks_[index]->bytes / 2 <= bytes) return remove(index);
    }
    return nullptr;
  }

  void keep(Block* block) {
    while (count_ == kMostKeptBlocks || bytes_ + block->bytes > kMostKeptBytes) std::free(remove(0)->start);
    blocks_[count_++] = block;
    bytes_ += block->bytes;
  }

 private:
  Block* remove(int index) {
    Block* block = blocks_[index];
    for (--count_; index < count_; ++index) blocks_[index] = blocks_[index + 1];
    bytes_ -= block->bytes;
    return block;
  }

  Block* blocks_[kMostKeptBlocks] = {};  // oldest first
  int count_ = 0;
  size_t bytes_ = 0;
};

// Their sizes are powers of two, with a short stack for each.
class SmallBlocks {
 public:
  ~SmallBlocks() {
    for (Stack& stack : stacks_) {
      while (stack.count > 0) std::free(stack.blocks[--stack.count]->start);
    }
  }

  Block* take(size_t bytes) {
    Stack& stack = stacks_[std::countr_zero(bytes)];
    return stack.count > 0 ? stack.blocks[--stack.count] : nullptr;
  }

  void keep(Block* block) {
    Stack& stack = stacks_[std::countr_zero(block->bytes)];
    if (stack.count == kDepth) return std::free(block->start);
    stack.blocks[stack.count++] = block;
  }

 private:
  static constexpr int kDepth = 8;

  struct Stack {
    Block* blocks[kDepth];
    int count;
  } stacks_[std::bit_width(kMostSmallBytes)] = {};
};

thread_local KeptBlocks kept_blocks;
thread_local SmallBlocks small_blocks;

}  // namespace

// Aligned by hand, because glibc's aligned allocation bypasses its thread cache and costs several times as much.
void* allocate(size_t bytes) {
  const bool is_small = bytes <= kMostSmallBytes;
  if (is_small) bytes = std::bit_ceil(bytes);
  if (Block* kept = is_small ? small_blocks.take(bytes) : kept_blocks.take(bytes)) return kept + 1;
  void* start = std::malloc(bytes + kLineBytes + sizeof(Block));
  if (!start) throw std::runtime_error("out of memory for " + std::to_string(bytes) + " bytes of scratch space");
  const uintptr_t latest = reinterpret_cast<uintptr_t>(start) + kLineBytes + sizeof(Block);
  Block* aligned = reinterpret_cast<Block*>(latest & ~(kLineBytes - 1));
  aligned[-1] = {start, bytes};
  prefer_huge_pages(aligned, bytes);
  return aligned;
}

void release(void* memory) noexcept {
  Block* block = static_cast<Block*>(memory) - 1;
  if (block->bytes <= kMostSmallBytes) return small_blocks.keep(block);
  if (block->bytes <= kMostKeptBytes) return kept_blocks.keep(block);
  std::free(block->start);
}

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
