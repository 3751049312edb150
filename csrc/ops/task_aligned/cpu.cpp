// Task-aligned assignment, with no matrix of truths by points. Each truth in turn visits only the tiles of points that
// it may reach, lists its candidates' metrics and claims the best. On the way each point notes its closest truth, which
// is where it goes if several claim it. One thread does an image, so the thread count changes no bit.
#include "ops/task_aligned/cpu.h"

namespace fastdet::FASTDET_ISA {
namespace {

// A claim's truth is a column, or one of these.
constexpr int32_t kUnclaimed = -1, kContested = -2;

// Merges the lanes of each `part(index)`, ignoring NaN, into one lane of the hulls.
template <class T, class Part>
void find_hulls(int64_t count, BoxTile<T>* hulls, Part part) {
  const Lanes<T> far = broadcast(kInfinity<T>);
  for (int64_t index = 0; index < round_up(count, kLanes<T>); ++index) {
    const BoxTile<T> boxes = index < count ? part(index) : BoxTile<T>{far, far, -far, -far};
    BoxTile<T>& hull = hulls[index / kLanes<T>];
    const int lane = index % kLanes<T>;
    hull.x1[lane] = lowest_lane(at_most(far, boxes.x1));
    hull.y1[lane] = lowest_lane(at_most(far, boxes.y1));
    hull.x2[lane] = highest_lane(at_least(-far, boxes.x2));
    hull.y2[lane] = highest_lane(at_least(-far, boxes.y2));
  }
}

// The higher of two values, where NaN is the highest.
template <class T>
FASTDET_INLINE T higher(T a, T b) {
  return b > a || b != b ? b : a;
}

}  // namespace

template <class T>
PointIndex<T>::PointIndex(Strided<const T, 2> given, int64_t count)
    : tile_count_(divide_up(count, kLanes<T>)),
      group_count_(divide_up(tile_count_, kLanes<T>)),
      tiles_(tile_count_),
      tile_hulls_(group_count_),
      group_hulls_(divide_up(group_count_, kLanes<T>)) {
  find_hulls<T>(tile_count_, tile_hulls_, [&](int64_t tile) FASTDET_LAMBDA {
    const int64_t first = tile * kLanes<T>;
    const TileRows<T, T> rows = consecutive_rows<T>(given, first, count);
    const auto exists = counting_from<Integer<T>>(first) < Integer<T>(count);
    tiles_[tile] = {exists ? rows.column(0) : broadcast(T(NAN)), rows.column(1)};
    return points(tile);
  });
  find_hulls<T>(group_count_, group_hulls_, [&](int64_t group) FASTDET_LAMBDA { return tile_hulls_[group]; });
}

template <class T, class S>
Aligner<T, S>::Aligner(const Alignment<T, S>& alignment, const PointIndex<T>& index)
    : alignment_(alignment),
      index_(index),
      is_needed_(index.tile_count()),
      predicted_(index.tile_count()),
      closest_(index.tile_count()),
      claims_(alignment.point_count),
      truths_(alignment.truths.count),
      listed_metrics_(alignment.point_count),
      listed_overlaps_(alignment.point_count),
      listed_points_(alignment.point_count),
      picked_(alignment.point_count),
      listed_tiles_(index.tile_count()),
      positives_(alignment.point_count),
      miner_(alignment.point_count) {}

template <class T, class S>
template <class Visit>
void Aligner<T, S>::for_each_object(Visit visit) const {
  for (int32_t truth = 0; truth < alignment_.truths.count; ++truth) {
    const Box<T> box = row_as<Box, T>(alignment_.truths.boxes[image_][truth]);
    const int64_t label = alignment_.truths.labels[image_][truth];
    if (has_candidates(box, label, alignment_.classes)) visit(truth, box, label);
  }
}

template <class T, class S>
void Aligner<T, S>::begin(int64_t image) {
  image_ = image;
  bool* is_needed = is_needed_;
  fill(is_needed, index_.tile_count(), false);
  for_each_object([&](int32_t, const Box<T>& box, int64_t) {
    index_.search(broadcast_box(candidate_region(box, alignment_.rule)),
                  [=](int64_t tile) FASTDET_LAMBDA { is_needed[tile] = true; });
  });
}

template <class T, class S>
void Aligner<T, S>::predict(int64_t tile, const BoxTile<T>& boxes) {
  predicted_[tile] = measure_for_ciou(boxes);
  closest_[tile] = Closest();
}

// Calls `take(index)` for the `wanted` highest metrics.
template <class T, class S>
template <class Take>
void Aligner<T, S>::take_best(const T* metrics, int64_t count, int64_t wanted, Take take) {
  if (count <= wanted) {
    for (int64_t index = 0; index < count; ++index) take(index);
    return;
  }
  miner_.set_losses({metrics, {1}}, count, [](int64_t) FASTDET_LAMBDA { return Integers<T>{}; });
  miner_.pick(miner_.cut(wanted), picked_);
  for (int64_t index = 0; index < wanted; ++index) take(picked_[index]);
}

template <class T, class S>
void Aligner<T, S>::claim_points(int32_t truth, const Box<T>& box, int64_t label) {
  const Alignment<T, S> alignment = alignment_;  // a copy, which no store can change
  const Strided<const S, 2> scores = columns_after(alignment.scores[image_], label);
  const BoxTile<T> region = broadcast_box(candidate_region(box, alignment.rule));
  const MeasuredBox<Lanes<T>> measured = measure_for_ciou(broadcast_box(box));
  T *listed_metrics = listed_metrics_, *listed_overlaps = listed_overlaps_;
  Integer<T>* listed_points = listed_points_;
  int64_t listed = 0;
  // The tiles are listed first, so that their scores are on the way and the long steps below can overlap.
  int32_t* tiles = listed_tiles_;
  int64_t tile_count = 0;
  index_.search(region, [&](int64_t tile) FASTDET_LAMBDA {
    tiles[tile_count] = tile;
    tile_count += lanes_where(reaches(region, index_.points(tile))) != 0;
    __builtin_prefetch(scores[tile * kLanes<T>].data);
    __builtin_prefetch(scores[at_most((tile + 1) * kLanes<T>, alignment.point_count) - 1].data);
  });
  for (int64_t index = 0; index < tile_count; ++index) {
    const int64_t tile = tiles[index];
    const auto inside = reaches(region, index_.points(tile));
    const int64_t first = tile * kLanes<T>;
    Lanes<T> score;
    read_tile<T>(scores, first, alignment.point_count, 1, &score);
    const Lanes<T> overlaps = overlap(predicted_[tile], measured), metrics = log_metric(alignment, score, overlaps);

    Closest& closest = closest_[tile];
    const auto keys = order_keys<T>(overlaps);
    const auto is_closer = inside & (keys > closest.overlap);
    closest = {is_closer ? keys : closest.overlap, is_closer ? broadcast(Integer<T>(truth)) : closest.truth,
               is_closer ? metrics : closest.metric};

    const LaneSet lanes = lanes_where(inside & (metrics != no_metric<T>()));
    store_packed(listed_metrics + listed, metrics, lanes);
    store_packed(listed_overlaps + listed, overlaps, lanes);
    store_packed(listed_points + listed, counting_from<Integer<T>>(first), lanes);
    listed += size_of(lanes);
  }
  take_best(listed_metrics, listed, alignment.rule.top_k, [&](int64_t index) {
    Claim& claim = claims_[listed_points[index]];
    claim = {claim.truth == kUnclaimed ? truth : kContested, listed_metrics[index], listed_overlaps[index]};
  });
}

// Lists the claimed points as positives, and counts them.
template <class T, class S>
int64_t Aligner<T, S>::settle_claims() {
  Claim* claims = claims_;
  int32_t* positives = positives_;
  int64_t count = 0;
  for (int32_t point = 0, end = alignment_.point_count; point < end; ++point) {
    positives[count] = point;
    count += claims[point].truth != kUnclaimed;
    if (claims[point].truth != kContested) continue;
    const Closest& closest = closest_[point / kLanes<T>];
    const int lane = point % kLanes<T>;
    claims[point] = {int32_t(closest.truth[lane]), closest.metric[lane], from_order_key<T>(closest.overlap[lane])};
  }
  return count;
}

// Sorts the positives by truth, by counting, and keeps each truth's best. Returns how many remain.
template <class T, class S>
int64_t Aligner<T, S>::cut_again(int64_t count) {
  const int64_t truth_count = alignment_.truths.count;
  for (int64_t index = 0; index < count; ++index) ++truths_[claims_[positives_[index]].truth].end;
  for (int32_t truth = 0, start = 0; truth < truth_count; ++truth) {
    const int32_t size = truths_[truth].end;
    truths_[truth].end = start;
    start += size;
  }
  for (int64_t index = 0; index < count; ++index) {
    Claim& claim = claims_[positives_[index]];
    const int32_t place = truths_[claim.truth].end++;
    listed_points_[place] = positives_[index];
    listed_metrics_[place] = claim.metric;
    claim.truth = kUnclaimed;
  }
  for (int32_t truth = 0, start = 0; truth < truth_count; start = truths_[truth++].end) {
    take_best(listed_metrics_ + start, truths_[truth].end - start, alignment_.rule.second_top_k,
              [&](int64_t index) { claims_[listed_points_[start + index]].truth = truth; });
  }
  int64_t kept = 0;
  for (int64_t index = 0; index < count; ++index) {
    positives_[kept] = positives_[index];
    kept += claims_[positives_[index]].truth != kUnclaimed;
  }
  return kept;
}

template <class T, class S>
int64_t Aligner<T, S>::assign(int64_t* matches, T* targets) {
  const Truths<T>& truths = alignment_.truths;
  fill<Claim>(claims_, alignment_.point_count, {kUnclaimed, 0, 0});
  fill<Truth>(truths_, truths.count, {0, no_metric<T>(), 0});
  for_each_object([&](int32_t truth, const Box<T>& box, int64_t label) { claim_points(truth, box, label); });
  int64_t count = settle_claims();
  if (alignment_.rule.second_top_k > 0) count = cut_again(count);

  fill<int64_t>(matches, alignment_.point_count, -1);
  fill<T>(targets, alignment_.point_count, 0);
  for (int64_t index = 0; index < count; ++index) {
    const Claim& claim = claims_[positives_[index]];
    Truth& truth = truths_[matches[positives_[index]] = claim.truth];
    truth.best_metric = higher(truth.best_metric, claim.metric);
    truth.best_overlap = higher(truth.best_overlap, claim.overlap);
  }
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    const auto point = [&](int lane) FASTDET_LAMBDA { return positives_[at_most(first + lane, count - 1)]; };
    const auto of_truth = [&](T Truth::* member) FASTDET_LAMBDA {
      return gather_column<T>([&](int lane) FASTDET_LAMBDA { return &(truths_[claims_[point(lane)].truth].*member); });
    };
    const Lanes<T> metrics = gather_column<T>([&](int lane) FASTDET_LAMBDA { return &claims_[point(lane)].metric; });
    scatter_as<T>(
        target_score(metrics, of_truth(&Truth::best_metric), of_truth(&Truth::best_overlap), alignment_.rule.eps),
        kLanes<T>, [&](int lane) FASTDET_LAMBDA { return targets + point(lane); });
  }

  bool has_bad_label = false;
  for (int64_t truth = 0; truth < truths.count; ++truth) {
    has_bad_label |= is_bad_label(truths.labels[image_][truth], alignment_.classes);
  }
  if (has_bad_label) fill(targets, alignment_.point_count, T(NAN));
  return count;
}

template class PointIndex<float>;
template class PointIndex<double>;
template class Aligner<float, float>;
template class Aligner<double, double>;
template class Aligner<float, Half>;
template class Aligner<float, BFloat16>;

namespace {

template <class T, class S>
void solve(const AssignTaskAligned<T, S>& problem) {
  const Alignment<T, S>& alignment = problem.alignment;
  const int64_t count = alignment.point_count;
  const PointIndex<T> index(alignment.points, count);
  parallel_for(alignment.truths.batch, alignment_cycles(alignment), [&](int64_t begin, int64_t end) {
    Aligner<T, S> aligner(alignment, index);
    for (int64_t image = begin; image < end; ++image) {
      aligner.begin(image);
      for (int64_t tile = 0; tile < index.tile_count(); ++tile) {
        if (!aligner.needs(tile)) continue;
        aligner.predict(tile, load_tile<Box>(problem.predicted[image], tile * kLanes<T>, count));
      }
      aligner.assign(problem.matches + image * count, problem.targets + image * count);
    }
  });
}

}  // namespace
}  // namespace fastdet::FASTDET_ISA

FASTDET_STORAGE_KERNELS(AssignTaskAligned)
