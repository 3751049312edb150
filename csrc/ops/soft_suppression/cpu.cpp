// soft_nms. Each group's boxes are the leaves of a tree with a child in each lane of a vector. A child holds the hull
// of the boxes below it and the best of their scores. So the root names the next box to keep, and its decay visits, and
// brings up to date, only the branches that it overlaps.
//
// The leaves follow a Z-order curve through the ranks of the boxes' centres, which no outlier can stretch.
#include "core/cpu/tiles.h"
#include "core/cpu/z_order.h"
#include "ops/soft_suppression/problem.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int64_t kCyclesPerBox = 600;
constexpr int kMostLevels = 32;
constexpr int kGone = -1;  // the score of a box that is kept or dropped, and of a branch without others

template <class T>
struct Node {
  BoxTile<T> hulls;
  Lanes<T> scores;
  Integers<T> rows;  // that have those scores, the lowest among equals
};

// One thread's working memory, for groups of up to `capacity` boxes.
template <class T>
class ScoreTree {
 public:
  ScoreTree(const SoftNms<T>& problem, int64_t capacity)
      : problem_(problem), nodes_(capacity / (kLanes<T> - 1) + kMostLevels) {}

  // Overwrites the final score of each of these rows that is kept.
  void suppress(const uint32_t* rows, int64_t count, T* final_scores) {
    build(rows, count);
    for (Best best = best_of(nodes_[starts_[top_]]); best.score != kGone;) {
      final_scores[best.row] = best.score;
      const BoxTile<T> box = broadcast_box(row_as<Box, T>(problem_.boxes[best.row]));
      best = decay(top_, 0, {box, area(box)}, best.row);
    }
  }

 private:
  struct Best {
    T score;
    Integer<T> row;
  };

  FASTDET_INLINE static Best best_of(const Node<T>& node) {
    const T score = highest_lane(node.scores);
    return {score, lowest_lane(node.scores == score ? node.rows : broadcast(Integer<T>(INT32_MAX)))};
  }

  void build(const uint32_t* rows, int64_t count) {
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      Node<T>& leaf = nodes_[first / kLanes<T>];
      leaf.hulls = listed_rows<T>(problem_.boxes, rows + first, count - first).template tile<Box>();
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        leaf.rows[lane] = rows[at_most(first + lane, count - 1)];
        leaf.scores[lane] = first + lane < count ? problem_.scores[rows[first + lane]] : kGone;
      }
    }
    top_ = starts_[0] = 0;
    for (int64_t width = divide_up(count, kLanes<T>); width > 1; width = divide_up(width, kLanes<T>), ++top_) {
      starts_[top_ + 1] = starts_[top_] + width;
      for (int64_t index = 0; index < round_up(width, kLanes<T>); ++index) {
        const Node<T>& child = nodes_[starts_[top_] + at_most(index, width - 1)];
        Node<T>& parent = nodes_[starts_[top_ + 1] + index / kLanes<T>];
        const int lane = index % kLanes<T>;
        const Best best = best_of(child);
        parent.hulls.x1[lane] = lowest_lane(child.hulls.x1);
        parent.hulls.y1[lane] = lowest_lane(child.hulls.y1);
        parent.hulls.x2[lane] = highest_lane(child.hulls.x2);
        parent.hulls.y2[lane] = highest_lane(child.hulls.y2);
        parent.scores[lane] = index < width ? best.score : kGone;
        parent.rows[lane] = best.row;
      }
    }
  }

  // Removes the kept box from below a node, lowers the scores that it overlaps, and returns the node's new best.
  Best decay(int level, int64_t index, const MeasuredTile<T>& kept, Integer<T> kept_row) {
    Node<T>& node = nodes_[starts_[level] + index];
    const auto holds_kept = node.rows == kept_row;
    if (level == 0) {
      const Lanes<T> weights = decay_weight(kept.iou_with({node.hulls, area(node.hulls)}), problem_.decay);
      const Lanes<T> scores = node.scores * weights;
      const auto stays = (node.scores != kGone) & (scores >= problem_.decay.score_threshold) & ~holds_kept;
      node.scores = stays ? scores : broadcast(T(kGone));
      return best_of(node);
    }
    const auto affected = (node.scores != kGone) & (holds_kept | (signed_intersection(kept.boxes, node.hulls) > 0));
    Lanes<T> scores = node.scores;
    Integers<T> rows = node.rows;
    for (LaneSet lanes = lanes_where(affected); lanes; lanes &= lanes - 1) {
      const Best best = decay(level - 1, index * kLanes<T> + lowest_of(lanes), kept, kept_row);
      const auto is_child = counting_from<Integer<T>>(0) == lowest_of(lanes);
      scores = is_child ? broadcast(best.score) : scores;
      rows = is_child ? broadcast(best.row) : rows;
    }
    node.scores = scores;
    node.rows = rows;
    return best_of(node);
  }

  const SoftNms<T>& problem_;
  const Buffer<Node<T>> nodes_;  // level by level, from the leaves up
  int64_t starts_[kMostLevels];
  int top_ = 0;
};

template <class T>
void sort_along_curve(const SoftNms<T>& problem, uint32_t* rows, int64_t count, Entry<OrderKey<T>>* entries) {
  sort_in_z_order(rows, count, problem.count, entries, [&](uint32_t row, int axis) {
    return problem.boxes[row][axis] / 2 + problem.boxes[row][axis + 2] / 2;
  });
}

// Sorts the rows by group, writes where each group starts and the last ends, and counts the groups.
int64_t split_into_groups(Strided<const int64_t, 1> groups, uint32_t* rows, int64_t count, uint32_t* starts) {
  int64_t group_count = 1;
  starts[0] = 0;
  if (groups.data) {
    const Buffer<Entry<uint64_t>> entries(2 * count);
    sort_rows(rows, count, entries.data(), [&](uint32_t row) { return uint64_t(groups[row]); });
    for (int64_t place = 1; place < count; ++place) {
      if (entries[place].key != entries[place - 1].key) starts[group_count++] = place;
    }
  }
  starts[group_count] = count;
  return group_count;
}

template <class T>
void solve(const SoftNms<T>& problem) {
  const Buffer<uint32_t> rows(problem.count), starts(problem.count + 1);
  const Buffer<Entry<OrderKey<T>>> entries(2 * problem.count);
  const Buffer<T> final_scores(problem.count);
  int64_t count = 0;
  for (int64_t row = 0; row < problem.count; ++row) {
    final_scores[row] = kGone;
    rows[count] = row;
    count += problem.scores[row] >= problem.decay.score_threshold && is_finite(row_as<Box, T>(problem.boxes[row]));
  }
  if (count > 2 * kLanes<T>) sort_along_curve(problem, rows, count, entries.data());
  const int64_t groups = count > 0 ? split_into_groups(problem.groups, rows, count, starts) : 0;
  parallel_for(groups, kCyclesPerBox * count / at_least<int64_t>(groups, 1), [&](int64_t begin, int64_t end) {
    uint32_t largest = 0;
    for (int64_t group = begin; group < end; ++group) largest = at_least(largest, starts[group + 1] - starts[group]);
    ScoreTree<T> tree(problem, largest);
    for (int64_t group = begin; group < end; ++group) {
      tree.suppress(rows + starts[group], starts[group + 1] - starts[group], final_scores);
    }
  });

  count = 0;
  for (int64_t row = 0; row < problem.count; ++row) {
    rows[count] = row;
    count += final_scores[row] != kGone;
  }
  sort_rows(rows, count, entries.data(), [&](uint32_t row) { return ~order_key(final_scores[row]); });
  for (int64_t rank = 0; rank < count; ++rank) {
    problem.kept[rank] = rows[rank];
    problem.kept_scores[rank] = final_scores[rows[rank]] + 0;  // no -0, whose sign would follow the lanes
  }
  *problem.kept_count = count;
}

}  // namespace
}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(SoftNms)
