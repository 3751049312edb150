#include "core/call.h"
#include "ops/assignment/problem.h"

namespace fastdet {
namespace {

Tensor linear_assignment(Tensor cost, std::optional<Tensor> counts) {
  return with_storage_type(cost, [&]<class T, class S>(T, S) {
    const Call call(cost);
    Tensor rows = call.empty<int64_t>({cost.size(0), cost.size(2)});
    if (rows.numel() == 0) return rows;
    call.run(LinearAssignment<T, S>{
        .batch = cost.size(0),
        .row_count = cost.size(1),
        .column_count = cost.size(2),
        .cost = call.view<S, 3>(cost),
        .counts = counts ? call.contiguous<int64_t>(*counts) : nullptr,
        .rows = write<int64_t>(rows),
    });
    return rows;
  });
}

Tensor match_queries(Tensor logits, Tensor predicted, Tensor boxes, Tensor labels, bool centred, bool focal,
                     double class_weight, double l1_weight, double giou_weight, double alpha, double gamma) {
  return with_storage_type(logits, [&]<class T, class S>(T, S) {
    const Call call(logits);
    std::vector<int64_t> shape(logits.sizes().begin(), logits.sizes().end() - 1);
    const int64_t query_count = shape.back();
    shape.back() = labels.size(1);
    Tensor queries = call.empty<int64_t>(shape);
    if (queries.numel() == 0) return queries;
    call.run(MatchQueries<T, S>{
        .layers = queries.numel() / labels.numel(),
        .query_count = query_count,
        .classes = logits.sizes().back(),
        .logits = call.view<S, 4>(logits),
        .predicted = call.view<T, 4>(predicted),
        .truths = call.truths<T>(boxes, labels),
        .cost = {centred, focal, T(class_weight), T(l1_weight), T(giou_weight), T(alpha), T(gamma)},
        .queries = write<int64_t>(queries),
    });
    return queries;
  });
}

FASTDET_OPERATOR(linear_assignment)
FASTDET_OPERATOR(match_queries)

}  // namespace
}  // namespace fastdet
