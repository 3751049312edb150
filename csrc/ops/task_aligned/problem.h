// assign_task_aligned, task_aligned_loss and its gradient: their problems, and the arithmetic of the assignment that
// the CPU and CUDA kernels share. Metrics are kept as logarithms, which rank alike and do not underflow.
#pragma once

#include "core/iou_variants.h"
#include "core/logistic.h"
#include "core/problem.h"

namespace fastdet {

template <class T>
struct AlignmentRule {
  int64_t top_k, second_top_k;  // the latter is 0 if there is no second cut
  T alpha, beta, min_side, enlarge_below, eps;
};

// All that the assignment reads, but for the predicted boxes.
template <class T, class S>
struct Alignment {
  int64_t point_count, classes;
  Strided<const S, 3> scores;  // [batch, point_count, classes]
  bool scores_are_logits;
  Strided<const T, 2> points;  // [point_count, 2]
  Truths<T> truths;
  AlignmentRule<T> rule;
};

template <class T, class S>
struct AssignTaskAligned {
  Alignment<T, S> alignment;
  Strided<const T, 3> predicted;  // [batch, point_count, 4]
  int64_t* matches;               // [batch, point_count]
  T* targets;                     // the same; NaN throughout an image with a bad label
};

// What an anchor-free head gives, and how it is scored.
template <class T, class S>
struct AnchorFreeHead {
  int64_t batch, point_count, classes;
  int bins;
  Strided<const S, 3> distances;  // [batch, point_count, 4 * bins]
  Strided<const S, 3> logits;     // [batch, point_count, classes]
  Strided<const T, 2> points;
  Strided<const T, 1> strides;
  const T* class_weights;       // or null
  T image_height, image_width;  // 0 leaves L1 errors in strides

  FASTDET_INLINE T class_weight(int64_t label) const { return class_weights ? class_weights[label] : T(1); }
};

template <class T, class S>
struct TaskAlignedLoss {
  AnchorFreeHead<T, S> head;
  Truths<T> truths;
  AlignmentRule<T> rule;
  T* box;
  T* classification;
  T* distance;
  int64_t* matches;
  T* targets;
  T* normalizer;  // max(sum of the targets, 1), by which all terms are divided

  FASTDET_INLINE Alignment<T, S> alignment() const {
    return {head.point_count, head.classes, head.logits, true, head.points, truths, rule};
  }

  FASTDET_INLINE void write_terms(double boxes, double entropies, double distances, double target_sum) const {
    const double divisor = at_least(target_sum, 1.0);
    *box = T(boxes / divisor);
    *classification = T(entropies / divisor);
    *distance = T(distances / divisor);
    *normalizer = T(divisor);
  }
};

template <class T, class S>
struct TaskAlignedLossBackward {
  const T* box_gradient;
  const T* classification_gradient;
  const T* distance_gradient;
  const int64_t* matches;
  const T* targets;
  const T* normalizer;
  AnchorFreeHead<T, S> head;
  Truths<T> truths;
  Strided<S, 3> distances_gradient, logits_gradient;  // contiguous or channels first

  // A match that is not a truth with a good label counts as -1.
  FASTDET_INLINE bool is_positive(int64_t image, int64_t point) const {
    const int64_t truth = matches[image * head.point_count + point];
    return truth >= 0 && truth < truths.count && uint64_t(truths.labels[image][truth]) < uint64_t(head.classes);
  }
};

constexpr double kCiouEpsilon = 1e-7;

// Lanes.
template <class T>
FASTDET_INLINE MeasuredBox<T> measure_for_ciou(const Box<T>& box) {
  return measure<IouKind::kComplete>(box, ScalarOf<T>(kCiouEpsilon));
}

// Lanes.
template <class T>
FASTDET_INLINE IouPair<IouKind::kComplete, T> ciou(const MeasuredBox<T>& predicted, const MeasuredBox<T>& truth) {
  constexpr ScalarOf<T> kEpsilon = ScalarOf<T>(kCiouEpsilon);
  return {predicted, truth, {kEpsilon, kEpsilon, kEpsilon}};
}

// Lanes.
template <class T>
FASTDET_INLINE T overlap(const MeasuredBox<T>& predicted, const MeasuredBox<T>& truth) {
  return at_least(ciou(predicted, truth).value, T{});
}

template <class T>
FASTDET_INLINE bool has_candidates(const Box<T>& truth, int64_t label, int64_t classes) {
  return is_object(truth, label) && label < classes;
}

// Where a truth's candidates lie.
template <class T>
FASTDET_INLINE Box<T> candidate_region(const Box<T>& truth, const AlignmentRule<T>& rule) {
  const Box<T> least = corners<T>({(truth.x1 + truth.x2) / 2, (truth.y1 + truth.y2) / 2, rule.min_side, rule.min_side});
  const Box<T> across = truth.x2 - truth.x1 < rule.enlarge_below ? least : truth;
  const Box<T> down = truth.y2 - truth.y1 < rule.enlarge_below ? least : truth;
  return {across.x1, down.y1, across.x2, down.y2};
}

// Lanes. Whether a region may hold some of the points that have this hull. For a single point, whether it does.
template <class T>
FASTDET_INLINE auto reaches(const Box<T>& region, const Box<T>& hull) {
  return (region.x1 < hull.x2) & (hull.x1 < region.x2) & (region.y1 < hull.y2) & (hull.y1 < region.y2);
}

// Lanes. The logarithm of a metric of 0.
template <class T>
FASTDET_INLINE T no_metric() {
  return T{} - ScalarOf<T>(INFINITY);
}

// Lanes. For values from 0 up, and NaN. One that is subnormal counts as the smallest normal number.
template <class T>
FASTDET_INLINE T logarithm_from_zero(T value) {
  return value == 0 ? no_metric<T>() : logarithm(at_least(value, T{} + smallest_normal<ScalarOf<T>>()));
}

// Lanes. 0 to the power of 0 is 1.
template <class T>
FASTDET_INLINE T log_power(T log_base, ScalarOf<T> exponent) {
  return exponent * (exponent != 0 ? log_base : log_base == no_metric<T>() ? T{} : log_base);
}

// Lanes.
template <class T, class Scalar, class S>
FASTDET_INLINE T log_metric(const Alignment<Scalar, S>& alignment, T score, T overlap) {
  const T log_score = alignment.scores_are_logits
                          ? -logistic(score).softplus_of_negated
                          : logarithm_from_zero(((score >= 0) & (score <= 1)) ? score : T{} + Scalar(NAN));
  return log_power(log_score, alignment.rule.alpha) + log_power(logarithm_from_zero(overlap), alignment.rule.beta);
}

// Lanes. From the logarithms of a positive's metric and of its truth's best.
template <class T>
FASTDET_INLINE T target_score(T metric, T best_metric, T best_overlap, ScalarOf<T> eps) {
  return exponential(metric) * best_overlap / (exponential(best_metric) + eps);
}

}  // namespace fastdet
