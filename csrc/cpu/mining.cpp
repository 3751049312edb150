// mine_hard_negatives. Nothing is sorted: a vector quickselect finds the lowest loss that is mined, and one more pass
// picks the priors above it, and the first of those that tie with it.
#include "mining.h"

namespace fastdet::FASTDET_ISA {
namespace {

template <class T>
void solve(const MineHardNegatives<T>& problem) {
  const int64_t count = problem.prior_count;
  parallel_for(problem.batch, 1000 + 12 * count / kLanes<T>, [&](int64_t begin, int64_t end) {
    Miner<T> miner(count);
    const Buffer<Integer<T>> picked(count);
    for (int64_t image = begin; image < end; ++image) {
      const uint8_t* positive = problem.positive + image * count;
      uint8_t* mined = problem.mined + image * count;
      memset(mined, 0, count);
      const auto is_positive = [=](int64_t first) FASTDET_LAMBDA {
        return widen<T, uint8_t>(load_first<uint8_t, kLanes<T>>(positive + first, count - first)) != 0;
      };
      const int64_t positives = miner.set_losses(problem.loss + image * count, count, is_positive);
      const int64_t quota = negative_quota(positives, count, problem.ratio);
      if (quota > 0) miner.pick(miner.cut(quota), picked);
      for (const Integer<T>*prior = picked, *last = prior + quota; prior < last; ++prior) mined[*prior] = 1;
    }
  });
}

}  // namespace

FASTDET_COMPUTE_KERNELS(MineHardNegatives)

}  // namespace fastdet::FASTDET_ISA
