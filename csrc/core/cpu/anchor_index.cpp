#include "core/cpu/anchor_index.h"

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

}  // namespace

template <class T>
AnchorIndex<T>::AnchorIndex(Strided<const T, 2> anchors, int64_t count, BoxFormat format)
    : tile_count_(divide_up(count, kLanes<T>)),
      group_count_(divide_up(tile_count_, kLanes<T>)),
      tiles_(tile_count_),
      tile_summaries_(group_count_),
      group_summaries_(divide_up(group_count_, kLanes<T>)) {
  summarise<T>(tile_count_, tile_summaries_.data(), [&](int64_t index) FASTDET_LAMBDA {
    const int64_t first = index * kLanes<T>;
    BoxTile<T> raw = load_tile<Box>(anchors, first, count);
    if (format == BoxFormat::kCentred) raw = corners<Lanes<T>>({raw.x1, raw.y1, raw.x2, raw.y2});
    // An empty box has IoU 0 with everything, just as one that is not finite has, and it keeps the bounds simple.
    const auto usable = (area(raw) < kInfinity<T>)&(counting_from<Integer<T>>(first) < Integer<T>(count));
    const auto or_zero = [&](Lanes<T> values) FASTDET_LAMBDA { return usable ? values : Lanes<T>{}; };
    const BoxTile<T> box{or_zero(raw.x1), or_zero(raw.y1), or_zero(raw.x2), or_zero(raw.y2)};
    tiles_[index] = {box, or_zero(area(raw))};
    return Summary{box, box.x2 - box.x1, box.y2 - box.y1, tiles_[index].areas};
  });
  summarise<T>(group_count_, group_summaries_.data(),
               [&](int64_t index) FASTDET_LAMBDA { return tile_summaries_[index]; });
}

template class AnchorIndex<float>;
template class AnchorIndex<double>;

}  // namespace fastdet::FASTDET_ISA
