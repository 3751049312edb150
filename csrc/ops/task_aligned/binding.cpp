#include "core/call.h"
#include "ops/task_aligned/problem.h"

namespace fastdet {
namespace {

template <class T>
AlignmentRule<T> alignment_rule(int64_t top_k, std::optional<int64_t> second_top_k, double alpha, double beta,
                                double min_side, double enlarge_below, double eps) {
  return {top_k, second_top_k.value_or(0), T(alpha), T(beta), T(min_side), T(enlarge_below), T(eps)};
}

template <class T, class S>
AnchorFreeHead<T, S> anchor_free_head(const Call& call, Tensor& distances, Tensor& logits, Tensor& points,
                                      Tensor& strides, std::optional<Tensor>& class_weights, double image_height,
                                      double image_width) {
  return {logits.size(0),
          logits.size(1),
          logits.size(2),
          int(distances.size(2) / 4),
          call.view<S, 3>(distances),
          call.view<S, 3>(logits),
          call.view<T, 2>(points),
          call.view<T, 1>(strides),
          class_weights ? call.contiguous<T>(*class_weights) : nullptr,
          T(image_height),
          T(image_width)};
}

std::tuple<Tensor, Tensor> assign_task_aligned(Tensor scores, Tensor predicted, Tensor points, Tensor boxes,
                                               Tensor labels, int64_t top_k, std::optional<int64_t> second_top_k,
                                               double alpha, double beta, double min_side, double enlarge_below,
                                               double eps) {
  return with_storage_type(scores, [&]<class T, class S>(T, S) {
    const Call call(scores);
    const Alignment<T, S> alignment{scores.size(1),
                                    scores.size(2),
                                    call.view<S, 3>(scores),
                                    false,
                                    call.view<T, 2>(points),
                                    call.truths<T>(boxes, labels),
                                    alignment_rule<T>(top_k, second_top_k, alpha, beta, min_side, enlarge_below, eps)};
    const int64_t batch = scores.size(0), count = scores.size(1);
    Tensor matches = call.empty<int64_t>({batch, count}), targets = call.empty<T>({batch, count});
    if (matches.numel() > 0) {
      call.run(
          AssignTaskAligned<T, S>{alignment, call.view<T, 3>(predicted), write<int64_t>(matches), write<T>(targets)});
    }
    return std::tuple{matches, targets};
  });
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> task_aligned_loss(
    Tensor distances, Tensor logits, Tensor points, Tensor strides, Tensor boxes, Tensor labels,
    std::optional<Tensor> class_weights, double image_height, double image_width, int64_t top_k,
    std::optional<int64_t> second_top_k, double alpha, double beta, double min_side, double enlarge_below, double eps) {
  return with_storage_type(logits, [&]<class T, class S>(T, S) {
    const Call call(logits);
    const auto head =
        anchor_free_head<T, S>(call, distances, logits, points, strides, class_weights, image_height, image_width);
    Tensor box = call.empty<T>({}), classification = call.empty<T>({}), distance = call.empty<T>({});
    Tensor matches = call.empty<int64_t>({head.batch, head.point_count});
    Tensor targets = call.empty<T>({head.batch, head.point_count}), normalizer = call.empty<T>({});
    call.run(TaskAlignedLoss<T, S>{head, call.truths<T>(boxes, labels),
                                   alignment_rule<T>(top_k, second_top_k, alpha, beta, min_side, enlarge_below, eps),
                                   write<T>(box), write<T>(classification), write<T>(distance), write<int64_t>(matches),
                                   write<T>(targets), write<T>(normalizer)});
    return std::tuple{box, classification, distance, matches, targets, normalizer};
  });
}

std::tuple<Tensor, Tensor> task_aligned_loss_backward(Tensor box_gradient, Tensor classification_gradient,
                                                      Tensor distance_gradient, Tensor matches, Tensor targets,
                                                      Tensor normalizer, Tensor distances, Tensor logits, Tensor points,
                                                      Tensor strides, Tensor boxes, Tensor labels,
                                                      std::optional<Tensor> class_weights, double image_height,
                                                      double image_width) {
  return with_storage_type(logits, [&]<class T, class S>(T, S) {
    const Call call(logits);
    Tensor distances_gradient = call.empty_gradient(distances), logits_gradient = call.empty_gradient(logits);
    if (distances.numel() > 0) {
      call.run(TaskAlignedLossBackward<T, S>{
          call.contiguous<T>(box_gradient), call.contiguous<T>(classification_gradient),
          call.contiguous<T>(distance_gradient), call.contiguous<int64_t>(matches), call.contiguous<T>(targets),
          call.contiguous<T>(normalizer),
          anchor_free_head<T, S>(call, distances, logits, points, strides, class_weights, image_height, image_width),
          call.truths<T>(boxes, labels), call.write_gradient<S>(distances_gradient),
          call.write_gradient<S>(logits_gradient)});
    }
    return std::tuple{distances_gradient, logits_gradient};
  });
}

FASTDET_OPERATOR(assign_task_aligned)
FASTDET_OPERATOR(task_aligned_loss)
FASTDET_OPERATOR(task_aligned_loss_backward)

}  // namespace
}  // namespace fastdet
