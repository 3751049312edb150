// Task-aligned assignment of one image, shared by assign_task_aligned and task_aligned_loss.
#pragma once

#include "ops/mining/cpu.h"
#include "ops/task_aligned/problem.h"

namespace fastdet::FASTDET_ISA {

// Finds the tiles of points that a region may reach. Neighbouring points lie close together, so testing a vector of
// their tiles' hulls at once rules out most tiles, and one more level of it most groups of tiles.
template <class T>
class PointIndex {
 public:
  PointIndex(Strided<const T, 2> points, int64_t count);

  int64_t tile_count() const { return tile_count_; }

  // A tile's points, as boxes. No region reaches one that is not finite, or past the last.
  FASTDET_INLINE BoxTile<T> points(int64_t tile) const {
    const auto [x, y] = tiles_[tile];
    return {x, y, x, y};
  }

  // Calls `visit(tile)` in rising order.
  template <class Visit>
  FASTDET_INLINE void search(const BoxTile<T>& region, Visit visit) const {
    const auto descend = [&](const BoxTile<T>* hulls, int64_t index, auto next) FASTDET_LAMBDA {
      for (LaneSet near = lanes_where(reaches(region, hulls[index])); near; near &= near - 1) {
        next(index * kLanes<T> + lowest_of(near));
      }
    };
    for (int64_t index = 0; index * kLanes<T> < group_count_; ++index) {
      descend(group_hulls_, index, [&](int64_t group) FASTDET_LAMBDA { descend(tile_hulls_, group, visit); });
    }
  }

 private:
  struct Tile {
    Lanes<T> x, y;
  };

  int64_t tile_count_, group_count_;  // a group is as many tiles as a vector has lanes
  Buffer<Tile> tiles_;
  Buffer<BoxTile<T>> tile_hulls_, group_hulls_;  // a lane for each tile, and for each group
};

// One thread's working memory. For each image, call `begin`, then `predict` for each needed tile, then `assign`.
template <class T, class S>
class Aligner {
 public:
  Aligner(const Alignment<T, S>& alignment, const PointIndex<T>& index);

  void begin(int64_t image);

  // Whether the tile may hold a candidate.
  bool needs(int64_t tile) const { return is_needed_[tile]; }
  void predict(int64_t tile, const BoxTile<T>& boxes);

  // Writes the image's matches and targets. Returns how many `positives` there are.
  int64_t assign(int64_t* matches, T* targets);

  // In rising order.
  const int32_t* positives() const { return positives_; }

 private:
  // A point and the truth that it may go to.
  struct Claim {
    int32_t truth;
    T metric, overlap;
  };

  // For a tile of points: the candidate truth of highest overlap so far.
  struct Closest {
    Lanes<OrderKey<T>> overlap;
    Integers<T> truth;
    Lanes<T> metric;
  };

  struct Truth {
    int32_t end;  // of its positives, in the list by truth
    T best_metric, best_overlap;
  };

  template <class Visit>
  void for_each_object(Visit visit) const;
  void claim_points(int32_t truth, const Box<T>& box, int64_t label);
  int64_t settle_claims();
  int64_t cut_again(int64_t count);
  template <class Take>
  void take_best(const T* metrics, int64_t count, int64_t wanted, Take take);

  const Alignment<T, S>& alignment_;
  const PointIndex<T>& index_;
  int64_t image_ = 0;
  Buffer<bool> is_needed_;
  Buffer<MeasuredBox<Lanes<T>>> predicted_;
  Buffer<Closest> closest_;
  Buffer<Claim> claims_;
  Buffer<Truth> truths_;
  Buffer<T> listed_metrics_, listed_overlaps_;
  Buffer<Integer<T>> listed_points_, picked_;
  Buffer<int32_t> listed_tiles_, positives_;
  Miner<T> miner_;
};

// The rough cost of one image.
template <class T, class S>
int64_t alignment_cycles(const Alignment<T, S>& alignment) {
  return 10 * alignment.point_count + (500 + alignment.point_count / 4) * alignment.truths.count;
}

// The columns of a matrix from this one on.
template <class S>
FASTDET_INLINE Strided<S, 2> columns_after(Strided<S, 2> matrix, int64_t first) {
  matrix.data += first * matrix.strides[1];
  return matrix;
}

}  // namespace fastdet::FASTDET_ISA
