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
      const auto set_losses = [&](int64_t loss_stride, int64_t positive_stride) FASTDET_LAMBDA {
        const Strided<const uint8_t, 1> positive{problem.positive[image].data, {positive_stride}};
        return miner.set_losses({problem.loss[image].data, {loss_stride}}, count, [=](int64_t first) FASTDET_LAMBDA {
          return widen<T, uint8_t>(load_first<uint8_t, kLanes<T>>(positive.from(first), count - first)) != 0;
        });
      };
      const int64_t loss_stride = problem.loss.strides[1], positive_stride = problem.positive.strides[1];
      const bool is_dense = loss_stride == 1 && positive_stride == 1;  // constants make a faster loop
      const int64_t positives = is_dense ? set_losses(1, 1) : set_losses(loss_stride, positive_stride);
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
