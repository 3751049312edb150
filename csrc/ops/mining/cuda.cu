// mine_hard_negatives. One block per image counts the positives and selects the cut, with no sort.
//
// Like every cuda*.cu, this file is also built for the host by the tests; see python_tests/cuda_emulation.
#include "ops/mining/cuda.cuh"

namespace fastdet::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kImageBlock) mining_kernel(MineHardNegatives<T> problem) {
  const Strided<const T, 1> loss = problem.loss[blockIdx.x];
  const Strided<const uint8_t, 1> positive = problem.positive[blockIdx.x];
  uint8_t* mined = problem.mined + blockIdx.x * problem.prior_count;
  const auto rank_at = [=](int prior) {
    const Rank<T> rank = rank_of(loss[prior], prior);
    return positive[prior] ? 0 : rank;
  };
  mine<T>(int(problem.prior_count), rank_at, problem.ratio, [=](int prior, bool is_mined) { mined[prior] = is_mined; });
}

template <class T>
void solve(Device& device, const MineHardNegatives<T>& problem) {
  device.launch(mining_kernel<T>, problem.batch, kImageBlock, problem);
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_COMPUTE_KERNELS(MineHardNegatives)
