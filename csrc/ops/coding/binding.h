// Shared by the bindings of multibox_loss and ssd_detect.
#pragma once

#include "core/call.h"
#include "ops/coding/problem.h"

namespace fastdet {

template <class T, class S>
SsdOutputs<T, S> ssd_outputs(const Call& call, Tensor& offsets, Tensor& logits, Tensor& priors, double centre_variance,
                             double size_variance) {
  return {logits.size(0),
          logits.size(1),
          logits.size(2),
          call.view<S, 3>(offsets),
          call.view<S, 3>(logits),
          call.view<T, 2>(priors),
          {T(centre_variance), T(size_variance)}};
}

}  // namespace fastdet
