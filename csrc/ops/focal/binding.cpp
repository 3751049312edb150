#include "core/call.h"
#include "ops/focal/problem.h"

namespace fastdet {
namespace {

template <class T, class S>
FocalInputs<T, S> focal_inputs(const Call& call, Tensor& logits, Tensor& classes, double alpha, double gamma) {
  return {logits.size(0),
          logits.size(1),
          logits.size(2),
          call.view<S, 3>(logits),
          call.view<int64_t, 2>(classes),
          {T(alpha < 0 ? 1 : alpha), T(alpha < 0 ? 1 : 1 - alpha), T(gamma)}};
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

FASTDET_OPERATOR(focal_loss)
FASTDET_OPERATOR(focal_loss_backward)

}  // namespace
}  // namespace fastdet
