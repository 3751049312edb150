// Rotated nms and batched_nms. A group's boxes are laid out in tiles of neighbours, under a tree of upright bounds
// with as many branches as a vector has lanes. Each kept box descends to the tiles that it may suppress, and branches
// whose boxes are all decided are dropped. The grid for upright boxes does not serve: its reach rests on their IoU.
#include "core/cpu/z_order.h"
#include "ops/rotated/cpu.h"
#include "ops/suppression/cpu.h"

namespace fastdet::FASTDET_ISA {
namespace {

// Fewer boxes than this are not worth ordering by position.
constexpr int64_t kLeastOrdered = 64;

template <class T>
class Tree {
 public:
  // Position i holds the box `rows[order[i]]`.
  Tree(Strided<const T, 2> boxes, const uint32_t* rows, const uint32_t* order, int64_t count, T threshold)
      : threshold_(threshold), tiles_(divide_up(count, kDoubles)), nodes_(count / (kDoubles - 1) + kMostLevels) {
    Node* level = levels_[0] = nodes_;
    for (int64_t first = 0; first < count; first += kDoubles) {
      const auto row = [&](int64_t lane) FASTDET_LAMBDA { return rows[order[first + lane]]; };
      const Rectangles tile = tiles_[first / kDoubles] = load_rectangles(boxes, count - first, row);
      level[first / kDoubles] = {rotated::core(tile, threshold), first_lanes<double>(count - first)};
    }
    for (int64_t size = divide_up(count, kDoubles); size > 1; size = divide_up(size, kDoubles)) {
      const Node* below = level;
      level = levels_[++height_] = level + size;
      for (int64_t first = 0; first < size; first += kDoubles)
        level[first / kDoubles] = above(below + first, size - first);
    }
  }

  // Keeps a box and suppresses those that it overlaps too much, unless it has been suppressed itself.
  bool keep(uint32_t position) {
    LaneSet& undecided = levels_[0][position / kDoubles].undecided;
    if (!(undecided >> position % kDoubles & 1)) return false;
    undecided ^= 1 << position % kDoubles;
    kept_ = gather_rectangles(tiles_, [=](int) FASTDET_LAMBDA { return position; });
    kept_hull_ = rotated::hull(kept_);
    if (threshold_ < 1 && rotated::area(kept_)[0] > 0) suppress_under(height_, 0);
    return true;
  }

 private:
  static constexpr int kMostLevels = 32;

  // A lane for each box of a tile, or for each node of the level below.
  struct Node {
    Box<Doubles> cores;
    LaneSet undecided;
  };

  static Node above(const Node* children, int64_t count) {
    Node node{{}, first_lanes<double>(count)};
    for (int lane = 0; lane < kDoubles; ++lane) {
      const Box<Doubles>& cores = children[at_most<int64_t>(lane, count - 1)].cores;
      node.cores.x1[lane] = lowest_lane(cores.x1);
      node.cores.y1[lane] = lowest_lane(cores.y1);
      node.cores.x2[lane] = highest_lane(cores.x2);
      node.cores.y2[lane] = highest_lane(cores.y2);
    }
    return node;
  }

  FASTDET_INLINE LaneSet above_threshold(Doubles ious) const {
    return lanes_where(__builtin_convertvector(rounded_to<T>(ious), Doubles) > threshold_);
  }

  // Returns whether any box under the node is still undecided.
  bool suppress_under(int level, int64_t index) {
    Node& node = levels_[level][index];
    LaneSet near = node.undecided & lanes_touching(kept_hull_, node.cores);
    if (level == 0 && near) {
      node.undecided &= ~suppressed_among(tiles_[index], near);
    } else {
      for (; near; near &= near - 1) {
        if (!suppress_under(level - 1, index * kDoubles + lowest_of(near))) node.undecided ^= near & -near;
      }
    }
    return node.undecided;
  }

  __attribute__((noinline)) LaneSet suppressed_among(const Rectangles& tile, LaneSet near) const {
    const rotated::Pair<Doubles> pair(kept_, tile);
    return near & above_threshold(pair.iou_bound()) ? above_threshold(pair.iou()) : 0;
  }

  Rectangles kept_;  // in every lane
  Box<Doubles> kept_hull_;
  const double threshold_;
  const Buffer<Rectangles> tiles_;
  const Buffer<Node> nodes_;
  Node* levels_[kMostLevels];  // from the tiles up
  int height_ = 0;
};

template <class T>
void decide_group(const Nms<T>& problem, const uint32_t* rows, int64_t count, uint8_t* survives) {
  const Buffer<uint32_t> order(count), positions(count);
  for (int64_t rank = 0; rank < count; ++rank) order[rank] = rank;
  if (count >= kLeastOrdered) {
    const Buffer<Entry<OrderKey<T>>> entries(2 * count);
    sort_in_z_order(order, count, count, entries.data(),
                    [&](uint32_t rank, int axis) { return problem.boxes[rows[rank]][axis]; });
  }
  for (int64_t position = 0; position < count; ++position) positions[order[position]] = position;
  Tree<T> tree(problem.boxes, rows, order, count, problem.iou_threshold);
  for (int64_t rank = 0; rank < count; ++rank) {
    survives[rows[rank]] = tree.keep(positions[rank]) && is_finite_rotated(problem.boxes[rows[rank]]);
  }
}

template <class T>
void solve(const RotatedNms<T>& problem) {
  constexpr int kCyclesPerBox = 200;
  suppress_by_group<T>(problem, kCyclesPerBox, decide_group<T>);
}

}  // namespace
}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(RotatedNms)
