// match_priors: a launch for each of cuda.cuh's two steps.
#include "ops/matching/cuda.cuh"

namespace fastdet::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlock) threshold_match_kernel(MatchPlan<T> plan, int64_t* matches) {
  match_by_threshold(plan, matches);
}

template <class T>
__global__ void __launch_bounds__(kImageBlock) claim_kernel(MatchPlan<T> plan, int64_t* matches) {
  give_each_truth_a_prior(plan, matches);
}

template <class T>
void solve(Device& device, const MatchPriors<T>& problem) {
  const MatchPlan<T> plan(device, problem.matching);
  device.launch(threshold_match_kernel<T>, plan.blocks(), kBlock, plan, problem.matches);
  device.launch(claim_kernel<T>, plan.truths.batch, kImageBlock, plan, problem.matches);
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_COMPUTE_KERNELS(MatchPriors)
