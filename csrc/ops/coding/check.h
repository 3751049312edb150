// Shared by the random problems of multibox_loss and ssd_detect.
#pragma once

#include "core/check/random_inputs.h"
#include "ops/coding/problem.h"

namespace fastdet::check {

template <class T>
constexpr Variances<T> kVariances{T(0.1), T(0.2)};

template <class T, class S>
SsdOutputs<T, S> random_ssd_outputs(RandomInputs& random) {
  const int64_t batch = random.size(2), count = random.size_or_zero(12), columns = random.size(6);
  const double spread = random.one_of({1.0, 8.0, 120.0});
  return {batch,
          count,
          columns,
          random.uniform<S>({batch, count, 4}, -3, 3),
          random.uniform<S>({batch, count, columns}, -spread, spread),
          random.priors<T>(count),
          kVariances<T>};
}

}  // namespace fastdet::check
