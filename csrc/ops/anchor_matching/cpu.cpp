// match_anchors. The anchors are cut into chunks whose index fits the cache, and threads share the chunks, so one image
// keeps them all busy. In each chunk, every truth visits the tiles that it overlaps and notes its highest IoU there.
// The rescue then rescans only the chunks in which a truth reached its highest IoU of all.
#include "core/cpu/anchor_index.h"
#include "ops/anchor_matching/problem.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int64_t kLeastChunk = 2048;
constexpr int64_t kMostChunks = 32;  // keeps the table of highest IoUs linear in the truths

template <class T>
class AnchorMatcher {
 public:
  explicit AnchorMatcher(const MatchAnchors<T>& problem)
      : problem_(problem),
        truths_(problem.truths),
        chunk_size_(at_least(round_up(divide_up(problem.anchor_count, kMostChunks), 256), kLeastChunk)),
        chunks_(divide_up(problem.anchor_count, chunk_size_)),
        padded_count_(round_up(problem.anchor_count, 16)),
        best_truths_(truths_.batch * padded_count_),
        highest_ious_(truths_.batch * chunks_ * truths_.count) {}

  void match() {
    const int64_t cycles = at_most(chunk_size_, problem_.anchor_count) * (24 + truths_.count / 2) / kLanes<T>;
    // Detectors list their large anchors, which meet every truth, last. Dealing the chunks out spreads those.
    const auto dealt = [&](int64_t turn) { return turn < (chunks_ + 1) / 2 ? 2 * turn : 2 * (chunks_ - turn) - 1; };
    parallel_for_runs(chunks_, truths_.batch, cycles,
                      [&](int64_t turn, int64_t begin, int64_t end) { match_chunk(dealt(turn), begin, end); });
    if (!problem_.rescue) return;
    parallel_for(truths_.batch, truths_.count * 8 * chunk_size_ / kLanes<T>, [&](int64_t begin, int64_t end) {
      for (int64_t image = begin; image < end; ++image) {
        for (int64_t truth = 0; truth < truths_.count; ++truth) rescue(image, truth);
      }
    });
  }

 private:
  Box<T> box_of(int64_t image, int64_t truth) const { return row_as<Box, T>(truths_.boxes[image][truth]); }

  T& highest_iou(int64_t image, int64_t chunk, int64_t truth) const {
    return highest_ious_[(image * chunks_ + chunk) * truths_.count + truth];
  }

  void match_chunk(int64_t chunk, int64_t first_image, int64_t end_image) const {
    const int64_t start = chunk * chunk_size_, count = at_most(problem_.anchor_count - start, chunk_size_);
    const AnchorIndex<T> index(problem_.anchors.from(start), count, BoxFormat::kCorners);
    const Buffer<T> buffer(count);
    // A rescued anchor takes its own best truth, however low their IoU.
    const T least_iou = at_least(problem_.rescue ? 0 : problem_.low, from_order_key<T>(order_key(T(0)) + 1));
    for (int64_t image = first_image; image < end_image; ++image) {
      T* best_ious = buffer;
      Integer<T>* best_truths = best_truths_ + image * padded_count_ + start;
      int64_t first_object = 0;
      const auto counts = [&](int64_t truth) { return is_object(box_of(image, truth), truths_.labels[image][truth]); };
      while (first_object < truths_.count && !counts(first_object)) ++first_object;
      fill<T>(best_ious, index.padded_count(), 0);
      fill<Integer<T>>(best_truths, index.padded_count(), first_object < truths_.count ? first_object : -1);
      for (int64_t truth = 0; truth < truths_.count; ++truth) {
        highest_iou(image, chunk, truth) =
            counts(truth) ? index.offer(box_of(image, truth), truth, least_iou, best_ious, best_truths).iou : 0;
      }
      for (int64_t first = 0; first < count; first += kLanes<T>) {
        const Integers<T> matches =
            match_by_thresholds(load(best_ious + first), load(best_truths + first), problem_.high, problem_.low);
        int64_t* output = problem_.matches + image * problem_.anchor_count + start + first;
        if (count - first >= kLanes<T>) {
          for (int lane = 0; lane < kLanes<T>; ++lane) output[lane] = matches[lane];
        } else {
          for (int lane = 0; lane < count - first; ++lane) output[lane] = matches[lane];
        }
      }
    }
  }

  void rescue(int64_t image, int64_t truth) const {
    T highest = 0;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) highest = at_least(highest, highest_iou(image, chunk, truth));
    if (highest == 0 || highest >= problem_.high) return;
    const BoxTile<T> box = broadcast_box(box_of(image, truth));
    const Lanes<T> box_area = area(box);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      if (highest_iou(image, chunk, truth) < highest) continue;
      const int64_t end = at_most((chunk + 1) * chunk_size_, problem_.anchor_count);
      for (int64_t first = chunk * chunk_size_; first < end; first += kLanes<T>) {
        const BoxTile<T> tile = load_tile<Box>(problem_.anchors, first, end);
        if (!lanes_where(signed_intersection(tile, box) > 0)) continue;
        LaneSet ties = lanes_where(iou(tile, area(tile), box, box_area) == highest) & first_lanes<T>(end - first);
        for (; ties; ties &= ties - 1) {
          const int64_t anchor = first + lowest_of(ties);
          problem_.matches[image * problem_.anchor_count + anchor] = best_truths_[image * padded_count_ + anchor];
        }
      }
    }
  }

  const MatchAnchors<T>& problem_;
  const Truths<T>& truths_;
  const int64_t chunk_size_, chunks_, padded_count_;
  const Buffer<Integer<T>> best_truths_;  // [batch, padded_count]
  const Buffer<T> highest_ious_;          // [batch, chunks, truths]
};

template <class T>
void solve(const MatchAnchors<T>& problem) {
  runtime::prefer_huge_pages(problem.matches, problem.truths.batch * problem.anchor_count * sizeof(int64_t));
  AnchorMatcher<T>(problem).match();
}

}  // namespace
}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(MatchAnchors)
