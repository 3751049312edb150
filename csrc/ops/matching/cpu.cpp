// match_priors. Each truth searches an index of the priors, and offers itself to those within the threshold.
//
// Truths then own priors by the suitor algorithm: each proposes to the best prior that prefers it to its present owner,
// who proposes anew. That ends in the greedy matching, and takes about one search a truth even if all are identical.
#include "ops/matching/cpu.h"

namespace fastdet::FASTDET_ISA {

template <class T>
Matcher<T>::Matcher(const Matching<T>& matching, const AnchorIndex<T>& index)
    : matching_(matching),
      index_(index),
      best_ious_(matching.prior_count),
      owner_ious_(matching.prior_count),
      matches_(matching.prior_count),
      owners_(matching.prior_count),
      choices_(matching.truths.count),
      by_best_iou_(2 * matching.truths.count) {
  fill<T>(owner_ious_, index.padded_count(), 0);
  fill<Integer<T>>(owners_, index.padded_count(), -1);
}

// The truth's best prior among those that prefer it to their owners.
template <class T>
BestAnchor<T> Matcher<T>::propose(const Box<T>& box, Integer<T> truth) const {
  return index_.search(box, kInfinity<T>, [&](int64_t first, Lanes<T> ious) FASTDET_LAMBDA {
    const Lanes<T> held = load(owner_ious_ + first);
    return (ious > held) | ((ious == held) & (load(owners_ + first) > truth)) ? ious : Lanes<T>{};
  });
}

template <class T>
const Integer<T>* Matcher<T>::match(int64_t image) {
  using Key = OrderKey<T>;
  const int64_t truth_count = matching_.truths.count, padded = index_.padded_count();
  const auto box_of = [&](int64_t truth) { return row_as<Box, T>(matching_.truths.boxes[image][truth]); };
  const T threshold = matching_.iou_threshold;
  fill<T>(best_ious_, padded, threshold > 0 ? from_order_key<T>(order_key(threshold) - 1) : -1);
  fill<Integer<T>>(matches_, padded, -1);

  int64_t suitors = 0;
  for (int64_t truth = 0; truth < truth_count; ++truth) {
    if (!is_object(box_of(truth), matching_.truths.labels[image][truth])) continue;
    choices_[truth] = index_.offer(box_of(truth), truth, threshold, best_ious_, matches_);
    by_best_iou_[suitors++] = {~order_key(choices_[truth].iou), Key(truth)};
  }
  // The order does not change the outcome, but the strongest first are seldom displaced.
  sort<Key>(by_best_iou_, by_best_iou_ + truth_count, suitors);
  for (int64_t index = 0; index < suitors; ++index) {
    for (Integer<T> truth = by_best_iou_[index].index; truth >= 0;) {
      BestAnchor<T>& choice = choices_[truth];
      if (choice.iou > 0 && owners_[choice.anchor] >= 0) choice = propose(box_of(truth), truth);
      if (choice.iou == 0) break;
      const Integer<T> displaced = owners_[choice.anchor];
      owners_[choice.anchor] = truth;
      owner_ious_[choice.anchor] = choice.iou;
      truth = displaced;
    }
  }
  for (int64_t index = 0; index < suitors; ++index) {
    const Integer<T> truth = by_best_iou_[index].index;
    const auto [overlap, prior] = choices_[truth];
    if (overlap > 0) {
      matches_[prior] = truth;
      owners_[prior] = -1;
      owner_ious_[prior] = 0;
    }
  }
  store(matches_ + matching_.prior_count, broadcast(Integer<T>(-1)));
  return matches_;
}

template class Matcher<float>;
template class Matcher<double>;

namespace {

template <class T>
void solve(const MatchPriors<T>& problem) {
  const Matching<T>& matching = problem.matching;
  const int64_t count = matching.prior_count;
  const AnchorIndex<T> index(matching.priors, count, BoxFormat::kCentred);
  runtime::prefer_huge_pages(problem.matches, matching.truths.batch * count * sizeof(int64_t));
  parallel_for(matching.truths.batch, matching_cycles(matching), [&](int64_t begin, int64_t end) {
    Matcher<T> matcher(matching, index);
    for (int64_t image = begin, size = count; image < end; ++image) {
      const Integer<T>* matches = matcher.match(image);
      int64_t* output = problem.matches + image * size;
      for (int64_t prior = 0; prior < size; ++prior) output[prior] = matches[prior];
    }
  });
}

}  // namespace

}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(MatchPriors)
