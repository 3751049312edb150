// Picking one image's hardest negatives with one block, shared by mine_hard_negatives and multibox_loss.
#pragma once

#include "core/cuda/selection.cuh"
#include "ops/mining/problem.h"

namespace fastdet::cuda {

// Calls `use(prior, is_mined)` for each prior. `rank_at` gives a negative's rank, and 0 for a positive.
template <class T, class RankAt, class Use>
__device__ inline void mine(int count, RankAt rank_at, double ratio, Use use) {
  int positives = 0;
  for_each_item(count, rank_at, [&](int, Rank<T> rank) { positives += rank == 0; });
  positives = block_sum(positives);
  const int quota = int(negative_quota(positives, count, ratio));
  const Rank<T> cut = quota > 0 && quota < count - positives ? find_cut<T>(count, rank_at, quota, quota) : 1;
  for_each_item(count, rank_at, [&](int prior, Rank<T> rank) { use(prior, quota > 0 && rank >= cut); });
}

}  // namespace fastdet::cuda
