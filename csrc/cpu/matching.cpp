// match_priors. Neighbouring priors are alike, so one bound on a truth's IoU with a whole tile of them, itself computed
// for a vector of tiles at once, rules out most tiles, and one more level of it most groups of tiles. The bound takes
// the same monotonic steps as the IoU, so it needs no margin for rounding.
//
// Truths then own priors by the suitor algorithm: each proposes to the best prior that prefers it to its present owner,
// who proposes anew. That ends in the greedy matching, and takes about one search a truth even if all are identical.
#include "matching.h"

namespace fastdet::FASTDET_ISA {

namespace {

// Merges the lanes of each `part(index)` into one lane of the summaries.
template <class T, class Summary, class Part>
void summarise(int64_t count, Summary* summaries, Part part) {
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    T facts[7][kLanes<T>] = {};  // a Summary, lane by lane
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const Summary one = part(at_most(first + lane, count - 1));
      facts[0][lane] = lowest_lane(one.extent.x1);
      facts[1][lane] = lowest_lane(one.extent.y1);
      facts[2][lane] = highest_lane(one.extent.x2);
      facts[3][lane] = highest_lane(one.extent.y2);
      facts[4][lane] = highest_lane(one.widest);
      facts[5][lane] = highest_lane(one.tallest);
      facts[6][lane] = lowest_lane(one.least_area);
    }
    static_assert(sizeof facts == sizeof(Summary));
    memcpy(summaries + first / kLanes<T>, facts, sizeof facts);
  }
}

// Calls `visit(first + lane)` for each of the lanes, from the highest down.
template <class Visit>
FASTDET_INLINE void for_each_backwards(LaneSet lanes, int64_t first, Visit visit) {
  while (lanes) {
    const int lane = 31 - __builtin_clz(lanes);
    lanes ^= 1 << lane;
    visit(first + lane);
  }
}

}  // namespace

template <class T>
PriorIndex<T>::PriorIndex(const Centred<T>* priors, int64_t count)
    : tile_count(divide_up(count, kLanes<T>)),
      group_count(divide_up(tile_count, kLanes<T>)),
      tiles(tile_count),
      tile_summaries(group_count),
      group_summaries(divide_up(group_count, kLanes<T>)) {
  summarise<T>(tile_count, tile_summaries.data(), [&](int64_t index) FASTDET_LAMBDA {
    const BoxTile<T> raw = corners(load_tile(priors + index * kLanes<T>, count - index * kLanes<T>));
    // An empty box has IoU 0 with everything, just as one that is not finite has, and it keeps the bounds simple.
    const auto usable = area(raw) < kInfinity<T>;
    const auto or_zero = [&](Lanes<T> values) FASTDET_LAMBDA { return usable ? values : Lanes<T>{}; };
    const BoxTile<T> box{or_zero(raw.x1), or_zero(raw.y1), or_zero(raw.x2), or_zero(raw.y2)};
    tiles[index] = {box, or_zero(area(raw))};
    return Summary{box, box.x2 - box.x1, box.y2 - box.y1, tiles[index].areas};
  });
  summarise<T>(group_count, group_summaries.data(),
               [&](int64_t index) FASTDET_LAMBDA { return tile_summaries[index]; });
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
  const auto promising = [&](const typename PriorIndex<T>::Summary& summary, int64_t count) FASTDET_LAMBDA {
    const Lanes<T> width = at_most(box.x2, summary.extent.x2) - at_least(box.x1, summary.extent.x1);
    const Lanes<T> height = at_most(box.y2, summary.extent.y2) - at_least(box.y1, summary.extent.y1);
    const Lanes<T> shared =
        at_least(at_most(width, summary.widest), zero) * at_least(at_most(height, summary.tallest), zero);
    const Lanes<T> bound = shared / ((box_area + summary.least_area) - shared);
    LaneSet hopeless = lanes_where((bound < to_beat) | (shared == 0));
    if (IsFirst) hopeless &= lanes_where(bound < threshold);
    return ~hopeless & first_lanes<T>(count);
  };
  const auto search_tile = [&](int64_t tile) FASTDET_LAMBDA {
    const int64_t first = tile * kStep;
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
  };
  const auto search_group = [&](int64_t group) FASTDET_LAMBDA {
    const LaneSet lanes = promising(index_.tile_summaries[group], index_.tile_count - group * kStep);
    for_each_backwards(lanes, group * kStep, search_tile);
    if (lanes) to_beat = highest_lane(best);
  };
  // Backwards, because detectors list their few large priors last, and those soon give a large truth an IoU to beat.
  for (int64_t first = round_up(index_.group_count, kStep); (first -= kStep) >= 0;) {
    for_each_backwards(promising(index_.group_summaries[first / kStep], index_.group_count - first), first,
                       search_group);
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
