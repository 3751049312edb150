// From tensors to a problem, for every native backend. Python has checked the arguments.
#include "core/call.h"
#include "ops/mining/problem.h"

namespace fastdet {
namespace {

Tensor mine_hard_negatives(Tensor loss, Tensor positive, double ratio) {
  return with_compute_type(loss, [&]<class T>(T) {
    const Call call(loss);
    Tensor mined = call.empty<uint8_t>(loss.sizes());
    if (mined.numel() == 0) return mined;
    call.run(MineHardNegatives<T>{
        .batch = loss.size(0),
        .prior_count = loss.size(1),
        .loss = call.view<T, 2>(loss),
        .positive = call.view<uint8_t, 2>(positive),
        .ratio = ratio,
        .mined = write<uint8_t>(mined),
    });
    return mined;
  });
}

FASTDET_OPERATOR(mine_hard_negatives)

}  // namespace
}  // namespace fastdet
