#include "ops/coding/binding.h"

#include "core/call.h"
#include "ops/multibox/problem.h"

namespace fastdet {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> multibox_loss(Tensor offsets, Tensor logits, Tensor priors, Tensor boxes,
                                                         Tensor labels, double iou_threshold, double ratio,
                                                         double centre_variance, double size_variance) {
  return with_storage_type(logits, [&]<class T, class S>(T, S) {
    const Call call(logits);
    const auto outputs = ssd_outputs<T, S>(call, offsets, logits, priors, centre_variance, size_variance);
    const Matching<T> matching{outputs.prior_count, outputs.priors, call.truths<T>(boxes, labels), T(iou_threshold)};
    Tensor localization = call.empty<T>({}), confidence = call.empty<T>({}), normalizer = call.empty<T>({});
    Tensor roles = call.empty<int32_t>({outputs.batch, outputs.prior_count});
    call.run(MultiboxLoss<T, S>{outputs, matching, ratio, write<T>(localization), write<T>(confidence),
                                write<int32_t>(roles), write<T>(normalizer)});
    return std::tuple{localization, confidence, roles, normalizer};
  });
}

std::tuple<Tensor, Tensor> multibox_loss_backward(Tensor localization_gradient, Tensor confidence_gradient,
                                                  Tensor offsets, Tensor logits, Tensor priors, Tensor boxes,
                                                  Tensor labels, Tensor roles, Tensor normalizer,
                                                  double centre_variance, double size_variance) {
  return with_storage_type(logits, [&]<class T, class S>(T, S) {
    const Call call(logits);
    Tensor offsets_gradient = call.empty_gradient(offsets), logits_gradient = call.empty_gradient(logits);
    if (logits.numel() > 0) {
      call.run(MultiboxLossBackward<T, S>{
          call.contiguous<T>(localization_gradient), call.contiguous<T>(confidence_gradient),
          ssd_outputs<T, S>(call, offsets, logits, priors, centre_variance, size_variance),
          call.truths<T>(boxes, labels), call.contiguous<int32_t>(roles), call.contiguous<T>(normalizer),
          call.write_gradient<S>(offsets_gradient), call.write_gradient<S>(logits_gradient)});
    }
    return std::tuple{offsets_gradient, logits_gradient};
  });
}

FASTDET_OPERATOR(multibox_loss)
FASTDET_OPERATOR(multibox_loss_backward)

}  // namespace
}  // namespace fastdet
