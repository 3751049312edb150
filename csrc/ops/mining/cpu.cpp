// mine_hard_negatives. Nothing is sorted: a vector quickselect finds the lowest loss that is mined, and one more pass
// picks the priors above it, and the first of those that tie with it.
//
// Like every cpu*.cpp, this file is built once for each instruction set; see core/cpu/kernel.h.
#include "ops/mining/cpu.h"

namespace fastdet::FASTDET_ISA {
namespace {

template <class T>
void solve(const MineHardNegatives<T>& problem) {
  const int64_t count = problem.prior_count;
  const int64_t cycles_per_image = 1000 + 12 * count / kLanes<T>;
  parallel_for(problem.batch, cycles_per_image, [&](int64_t begin, int64_t end) {
    Miner<T> miner(count);
    const Buffer<Integer<T>> buffer(count);
    Integer<T>* picked = buffer;
    for (int64_t image = begin; image < end; ++image) {
      const Strided<const uint8_t, 1> positive = problem.positive[image];
      const auto is_positive = [=](int64_t first) FASTDET_LAMBDA {
        return widen<T, uint8_t>(load_first<uint8_t, kLanes<T>>(positive.from(first), count - first)) != 0;
      };
      const int64_t positives = miner.set_losses(problem.loss[image], count, is_positive);
      const int64_t quota = negative_quota(positives, count, problem.ratio);
      if (quota > 0) miner.pick(miner.cut(quota), picked);

      uint8_t* mined = problem.mined + image * count;
      memset(mined, 0, count);
      for (int64_t index = 0; index < quota; ++index) mined[picked[index]] = 1;
    }
  });
}

}  // namespace

}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(MineHardNegatives)
