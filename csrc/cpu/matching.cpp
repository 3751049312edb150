// match_priors. Neighbouring priors are alike, so one bound on a truth's IoU with a whole tile of them, itself computed
// for a vector of tiles at once, rules out most tiles. The bound takes the same monotonic steps as the IoU, so it needs
// no margin for rounding.
//
// Truths then own priors by the suitor algorithm: each proposes to the best prior that prefers it to its present owner,
// who proposes anew. That ends in the greedy matching, and takes about one search a truth even if all are identical.
#include "matching.h"

namespace fastdet::FASTDET_ISA {

template <class T>
PriorIndex<T>::PriorIndex(const Centred<T>* priors, int64_t count)
    : tile_count(divide_up(count, kLanes<T>)), tiles(tile_count), summaries(divide_up(tile_count, kLanes<T>)) {
  constexpr int kStep = kLanes<T>;
  const Lanes<T> zero = {};
  for (int64_t group = 0; group * kStep < tile_count; ++group) {
    T facts[7][kStep] = {};  // a Summary, lane by lane
    for (int64_t lane = 0, index = group * kStep; lane < kStep && index < tile_count; ++lane, ++index) {
      const BoxTile<T> raw = corners(load_tile(priors + index * kStep, count - index * kStep));
      // An empty box has IoU 0 with everything, just as one that is not finite has, and it keeps the bounds simple.
      const auto usable = area(raw) < kInfinity<T>;
      const BoxTile<T> box{usable ? raw.x1 : zero, usable ? raw.y1 : zero, usable ? raw.x2 : zero,
                           usable ? raw.y2 : zero};
      const Lanes<T> areas = usable ? area(raw) : zero;
      tiles[index] = {box, areas};
      facts[0][lane] = lowest_lane(box.x1);
      facts[1][lane] = lowest_lane(box.y1);
      facts[2][lane] = highest_lane(box.x2);
      facts[3][lane] = highest_lane(box.y2);
      facts[4][lane] = highest_lane(box.x2 - box.x1);
      facts[5][lane] = highest_lane(box.y2 - box.y1);
      facts[6][lane] = lowest_lane(areas);
    }
    static_assert(sizeof facts == sizeof(Summary));
    memcpy(summaries + group, facts, sizeof facts);
  }
}

template <class T>
Matcher<T>::Matcher(const Matching<T>& matching, const PriorIndex<T>& index)
    : matching_(matching),
      index_(index),
      best_ious_(matching.prior_count),
      owner_ious_(matching.prior_count),
      matches_(matching.prior_count),
      owners_(matching.prior_count),
      choices_(matching.truths.count),
      by_best_iou_(2 * matching.truths.count) {
  fill<T>(owner_ious_, index.tile_count * kLanes<T>, 0);
  fill<Integer<T>>(owners_, index.tile_count * kLanes<T>, -1);
}

// The truth's best prior. The first search also offers the truth to every prior within the threshold; later ones pass
// over the priors that prefer their owners.
template <class T>
template <bool IsFirst>
typename Matcher<T>::Choice Matcher<T>::choose(const Box<T>& truth_box, Integer<T> truth) {
  constexpr int kStep = kLanes<T>;
  const BoxTile<T> box = broadcast_box(truth_box);
  const Lanes<T> box_area = area(box), zero = {};
  const T threshold = matching_.iou_threshold;
  const MeasuredTile<T>* tiles = index_.tiles;
  T* best_ious = best_ious_;
  Integer<T>* matches = matches_;
  Lanes<T> best = {};
  Integers<T> best_tile = {};
  T to_beat = 0;
  // Backwards, because detectors list their few large priors last, and those soon give a large truth an IoU to beat.
  for (int64_t group = divide_up(index_.tile_count, kStep); group-- > 0;) {
    const auto& summary = index_.summaries[group];
    const Lanes<T> width = at_most(box.x2, summary.extent.x2) - at_least(box.x1, summary.extent.x1);
    const Lanes<T> height = at_most(box.y2, summary.extent.y2) - at_least(box.y1, summary.extent.y1);
    const Lanes<T> shared =
        at_least(at_most(width, summary.widest), zero) * at_least(at_most(height, summary.tallest), zero);
    const Lanes<T> bound = shared / ((box_area + summary.least_area) - shared);
    LaneSet hopeless = lanes_where((bound < to_beat) | (shared == 0));
    if (IsFirst) hopeless &= lanes_where(bound < threshold);
    LaneSet visits = ~hopeless & first_lanes<T>(index_.tile_count - group * kStep);
    if (!visits) continue;
    do {
      const int lane = 31 - __builtin_clz(visits);
      visits ^= 1 << lane;
      const int64_t tile = group * kStep + lane, first = tile * kStep;
      Lanes<T> ious = tiles[tile].iou_with({box, box_area});
      if constexpr (IsFirst) {
        const Lanes<T> earlier = load(best_ious + first);
        store(matches + first, ious > earlier ? broadcast(truth) : load(matches + first));
        store(best_ious + first, at_least(earlier, ious));
      } else {
        const Lanes<T> held = load(owner_ious_ + first);
        ious = (ious > held) | ((ious == held) & (load(owners_ + first) > truth)) ? ious : zero;
      }
      best_tile = ious >= best ? broadcast(Integer<T>(tile)) : best_tile;
      best = at_least(best, ious);
    } while (visits);
    to_beat = highest_lane(best);
  }
  const Integers<T> priors = best_tile * kStep + counting_from<Integer<T>>(0);
  return {to_beat, lowest_lane(best == to_beat ? priors : broadcast(Integer<T>(INT32_MAX)))};
}

template <class T>
const Integer<T>* Matcher<T>::match(int64_t image) {
  using Key = OrderKey<T>;
  const int64_t truth_count = matching_.truths.count, padded = index_.tile_count * kLanes<T>;
  const Box<T>* boxes = matching_.truths.boxes + image * truth_count;
  const int64_t* labels = matching_.truths.labels + image * truth_count;
  const T threshold = matching_.iou_threshold;
  fill<T>(best_ious_, padded, threshold > 0 ? from_order_key<T>(order_key(threshold) - 1) : -1);
  fill<Integer<T>>(matches_, padded, -1);

  int64_t suitors = 0;
  for (int64_t truth = 0; truth < truth_count; ++truth) {
    if (!is_object(boxes[truth], labels[truth])) continue;
    choices_[truth] = choose<true>(boxes[truth], truth);
    by_best_iou_[suitors++] = {~order_key(choices_[truth].iou), Key(truth)};
  }
  // The order does not change the outcome, but the strongest first are seldom displaced.
  sort<Key>(by_best_iou_, by_best_iou_ + truth_count, suitors);
  for (int64_t index = 0; index < suitors; ++index) {
    for (Integer<T> truth = by_best_iou_[index].index; truth >= 0;) {
      Choice& choice = choices_[truth];
      if (choice.iou > 0 && owners_[choice.prior] >= 0) choice = choose<false>(boxes[truth], truth);
      if (choice.iou == 0) break;
      const Integer<T> displaced = owners_[choice.prior];
      owners_[choice.prior] = truth;
      owner_ious_[choice.prior] = choice.iou;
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

template struct PriorIndex<float>;
template struct PriorIndex<double>;
template class Matcher<float>;
template class Matcher<double>;

namespace {

template <class T>
void solve(const MatchPriors<T>& problem) {
  const Matching<T>& matching = problem.matching;
  const int64_t count = matching.prior_count;
  const PriorIndex<T> index(matching.priors, count);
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

FASTDET_COMPUTE_KERNELS(MatchPriors)

}  // namespace fastdet::FASTDET_ISA
