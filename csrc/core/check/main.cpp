// Runs every kernel on random problems without torch, so that it can run under sanitizers and emulators. All
// instruction sets, thread counts and strides must write the same bits. The digest that it prints lets
// tools/check_kernels.py demand the same of other compilers and processors; the Python suite shows that those bits are
// right.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>

#include "core/check/random_inputs.h"
#include "core/cpu/runtime.h"

namespace fastdet {
namespace {

InstructionSet chosen_set;
int thread_count = 1;
thread_local bool is_worker = false;

}  // namespace

InstructionSet runtime::instruction_set() { return chosen_set; }

// Blocks are exact, and full of something else each run, so that reading what was never written changes the digest.
void* runtime::allocate(size_t bytes) {
  return memset(operator new(bytes, std::align_val_t(kLineBytes)), thread_count == 1 ? 0xff : 0x3f, bytes);
}
void runtime::release(void* memory) noexcept { operator delete(memory, std::align_val_t(kLineBytes)); }
void runtime::prefer_huge_pages(void*, size_t) {}

void runtime::run_in_parallel(int64_t count, int64_t, Piece piece, const void* context) {
  if (thread_count == 1 || is_worker) return piece(context, 0, count);
  std::vector<std::thread> threads;
  for (int64_t begin = 0, share = (count + thread_count - 1) / thread_count; begin < count; begin += share) {
    threads.emplace_back([=] { is_worker = true, piece(context, begin, at_most(begin + share, count)); });
  }
  for (std::thread& thread : threads) thread.join();
}

namespace check {
namespace {

std::map<std::string, std::vector<Check>>& families() {
  static std::map<std::string, std::vector<Check>> by_name;
  return by_name;
}

int run_checks(int seeds) {
  uint64_t total = 0;
  for (const auto& [name, by_dtype] : families()) {
    for (int seed = 0; seed < seeds; ++seed) {
      std::vector<uint64_t> digests;
      for (const InstructionSet set : supported_instruction_sets()) {
        for (const int threads : {1, 3}) {
          chosen_set = set;
          thread_count = threads;
          RandomInputs random(RandomInputs::mix(seed, 0), digests.size());
          by_dtype[seed % by_dtype.size()](random);
          digests.push_back(random.digest());
          if (digests.back() == digests.front()) continue;
          std::fprintf(stderr, "%s with seed %d gives another result on %s with %d threads and other strides.\n",
                       name.c_str(), seed, name_of(set), threads);
          return 1;
        }
      }
      total = RandomInputs::mix(total, digests.front());
    }
  }
  std::printf("%016llx\n", static_cast<unsigned long long>(total));
  return 0;
}

}  // namespace

bool add_family(const char* name, std::vector<Check> by_dtype) { return families().emplace(name, by_dtype).second; }

}  // namespace check
}  // namespace fastdet

int main(int count, char** arguments) { return fastdet::check::run_checks(count > 1 ? std::atoi(arguments[1]) : 100); }
