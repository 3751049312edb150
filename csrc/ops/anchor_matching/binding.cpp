#include "core/call.h"
#include "ops/anchor_matching/problem.h"

namespace fastdet {
namespace {

Tensor match_anchors(Tensor anchors, Tensor boxes, Tensor labels, double high, double low, bool rescue) {
  return with_compute_type(anchors, [&]<class T>(T) {
    const Call call(anchors);
    Tensor matches = call.empty<int64_t>({labels.size(0), anchors.size(0)});
    if (matches.numel() == 0) return matches;
    call.run(MatchAnchors<T>{anchors.size(0), call.view<T, 2>(anchors), call.truths<T>(boxes, labels), T(high), T(low),
                             rescue, write<int64_t>(matches)});
    return matches;
  });
}

FASTDET_OPERATOR(match_anchors)

}  // namespace
}  // namespace fastdet
