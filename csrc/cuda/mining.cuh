// Hard-negative mining: one block per image counts the positives and selects the cut, with no sort.
#pragma once

#include "selection.cuh"

namespace fastdet::cuda {

// Calls `use(prior, is_positive, is_mined)` for each prior. `rank_at` gives a negative's rank, and 0 for a positive.
template <class T, class RankAt, class Use>
__device__ inline void mine(int count, RankAt rank_at, double ratio, Use use) {
  int positives = 0;
  for_each_item(count, rank_at, [&](int, Rank<T> rank) { positives += rank == 0; });
  positives = block_sum(positives);
  const int quota = int(negative_quota(positives, count, ratio));
  const Rank<T> cut = quota > 0 && quota < count - positives ? find_cut<T>(count, rank_at, quota, quota) : 1;
  for_each_item(count, rank_at, [&](int prior, Rank<T> rank) { use(prior, rank == 0, quota > 0 && rank >= cut); });
}

template <class T>
__global__ void __launch_bounds__(kImageBlock) mining_kernel(MineHardNegatives<T> problem) {
  const int64_t first = blockIdx.x * problem.prior_count;
  const T* loss = problem.loss + first;
  const uint8_t* positive = problem.positive + first;
  const auto rank_at = [=](int prior) {
    const Rank<T> rank = rank_of(loss[prior], prior);
    return positive[prior] ? 0 : rank;
  };
  mine<T>(int(problem.prior_count), rank_at, problem.ratio,
          [&](int prior, bool, bool mined) { problem.mined[first + prior] = mined; });
}

template <class T>
void solve(Device& device, const MineHardNegatives<T>& problem) {
  device.launch(mining_kernel<T>, problem.batch, kImageBlock, problem);
}

}  // namespace fastdet::cuda
