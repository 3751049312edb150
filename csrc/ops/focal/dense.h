// sigmoid_focal_loss, whose targets are dense and may be soft, as a formula for the elementwise driver.
#pragma once

#include "core/elementwise.h"
#include "ops/focal/problem.h"

namespace fastdet {

// `IsSquare` says that gamma is 2, which spares a logarithm and an exponential.
template <bool IsSquare, class T>
struct DenseFocalLoss {
  using Scalar = T;
  static constexpr int kWidth = 1;
  static constexpr T kSmallestNormal = smallest_normal<T>();

  template <class V>
  struct Terms {
    V p, not_p;
    V miss;  // 1 - p_t
    V weight, focus, entropy;
  };

  template <class V>
  struct Gradients {
    V first, second;
  };

  // Each term is a blend of two that are accurate however small, so nothing cancels.
  template <class V>
  FASTDET_INLINE Terms<V> terms(V logit, V target) const {
    const auto [p, not_p, if_negative, if_positive] = logistic(logit);
    const V rest = 1 - target, miss = p * rest + not_p * target;
    V focus = miss * miss;
    if constexpr (!IsSquare) {
      const V power = exponential(logarithm(at_most(at_least(miss, V{} + kSmallestNormal), V{} + 1)) * settings.gamma);
      focus = miss < kSmallestNormal ? V{} + T(settings.gamma == 0) : power;
    }
    const V weight = target * settings.positive_weight + rest * settings.negative_weight;
    return {p, not_p, miss, weight, focus, if_negative * rest + if_positive * target};
  }

  template <class V>
  FASTDET_INLINE V loss(V logit, V target) const {
    const Terms<V> term = terms(logit, target);
    return term.weight * (term.focus * term.entropy);
  }

  template <class V>
  FASTDET_INLINE Gradients<V> gradients(V logit, V target, V upstream) const {
    const auto [p, not_p, miss, weight, focus, entropy] = terms(logit, target);
    // The entropy vanishes with the miss, so their ratio is tame where a power of the miss below 0 is not.
    const V per_miss = IsSquare ? miss * entropy : miss < kSmallestNormal ? V{} : focus * (entropy / miss);
    const V by_miss = per_miss * settings.gamma, rest = 1 - target;
    const V by_logit = focus * (p * rest - not_p * target) + by_miss * ((rest - target) * (p * not_p));
    const V by_target = weight * (by_miss * (not_p - p) - focus * logit) +
                        (focus * entropy) * (settings.positive_weight - settings.negative_weight);
    return {upstream * (weight * by_logit), upstream * by_target};
  }

  FocalSettings<T> settings;
};

template <class T>
using SquareFocalLoss = DenseFocalLoss<true, T>;
template <class T>
using GeneralFocalLoss = DenseFocalLoss<false, T>;

// Calls `function` with the formula for these settings.
template <class T, class Function>
auto with_dense_focal_loss(const FocalSettings<T>& settings, Function function) {
  return settings.gamma == 2 ? function(SquareFocalLoss<T>{settings}) : function(GeneralFocalLoss<T>{settings});
}

}  // namespace fastdet
