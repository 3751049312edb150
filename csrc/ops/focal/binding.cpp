#include "core/elementwise_call.h"
#include "ops/focal/dense.h"

namespace fastdet {
namespace {

template <class T>
FocalSettings<T> focal_settings(double alpha, double gamma) {
  return {T(alpha < 0 ? 1 : alpha), T(alpha < 0 ? 1 : 1 - alpha), T(gamma)};
}

template <class T, class S>
FocalInputs<T, S> focal_inputs(const Call& call, Tensor& logits, Tensor& classes, double alpha, double gamma) {
  return {logits.size(0),
          logits.size(1),
          logits.size(2),
          call.view<S, 3>(logits),
          call.view<int64_t, 2>(classes),
          focal_settings<T>(alpha, gamma)};
}

Tensor focal_loss(Tensor logits, Tensor classes, double alpha, double gamma) {
  return with_storage_type(logits, [&]<class T, class S>(T, S) {
    const Call call(logits);
    Tensor sums = call.empty<T>({logits.size(0)});
    if (sums.numel() == 0) return sums;
    call.run(FocalLoss<T, S>{focal_inputs<T, S>(call, logits, classes, alpha, gamma), write<T>(sums)});
    return sums;
  });
}

Tensor focal_loss_backward(Tensor sum_gradients, Tensor logits, Tensor classes, double alpha, double gamma) {
  return with_storage_type(logits, [&]<class T, class S>(T, S) {
    const Call call(logits);
    Tensor gradient = call.empty_gradient(logits);
    if (gradient.numel() == 0) return gradient;
    call.run(FocalLossBackward<T, S>{call.contiguous<T>(sum_gradients),
                                     focal_inputs<T, S>(call, logits, classes, alpha, gamma),
                                     call.write_gradient<S>(gradient)});
    return gradient;
  });
}

Tensor sigmoid_focal_loss(Tensor inputs, Tensor targets, int64_t reduction, double alpha, double gamma) {
  return with_compute_type(inputs, [&]<class T>(T) {
    return with_dense_focal_loss(focal_settings<T>(alpha, gamma), [&](const auto& formula) {
      return elementwise_loss(formula, inputs, targets, reduction);
    });
  });
}

std::tuple<Tensor, Tensor> sigmoid_focal_loss_backward(Tensor upstream, Tensor inputs, Tensor targets, bool for_second,
                                                       int64_t reduction, double alpha, double gamma) {
  return with_compute_type(inputs, [&]<class T>(T) {
    return with_dense_focal_loss(focal_settings<T>(alpha, gamma), [&](const auto& formula) {
      return elementwise_backward(formula, upstream, inputs, targets, reduction, for_second);
    });
  });
}

FASTDET_OPERATOR(focal_loss)
FASTDET_OPERATOR(focal_loss_backward)
FASTDET_OPERATOR(sigmoid_focal_loss)
FASTDET_OPERATOR(sigmoid_focal_loss_backward)

}  // namespace
}  // namespace fastdet
