#include "core/call.h"
#include "ops/matching/problem.h"

namespace fastdet {
namespace {

Tensor match_priors(Tensor priors, Tensor boxes, Tensor labels, double iou_threshold) {
  return with_compute_type(priors, [&]<class T>(T) {
    const Call call(priors);
    const Matching<T> matching{priors.size(0), call.view<T, 2>(priors), call.truths<T>(boxes, labels),
                               T(iou_threshold)};
    Tensor matches = call.empty<int64_t>({matching.truths.batch, matching.prior_count});
    if (matches.numel() > 0) call.run(MatchPriors<T>{matching, write<int64_t>(matches)});
    return matches;
  });
}

FASTDET_OPERATOR(match_priors)

}  // namespace
}  // namespace fastdet
