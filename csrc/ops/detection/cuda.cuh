// The second half of detection: one block per image turns its candidates into detections.
//
// The block selects the next best thousand candidates, sorts and decodes just those, and drops the ones that earlier
// detections suppress. Then, 64 survivors at a time, it resolves their conflicts with bit masks and tests the others
// against those kept. It stops at `max_detections`, so most candidates are never sorted or decoded.
#pragma once

#include "core/cuda/geometry.cuh"
#include "ops/detection/cuda_candidates.cuh"

namespace fastdet::cuda {

constexpr int kRound = 2 * kWarp;  // survivors decided together
constexpr int kStagedBoxes = 256;  // detections staged in shared memory at a time
constexpr int kScreened = 16;      // boxes screened together
static_assert(kRound == 2 * kImageBlock / kWarp, "each warp compares two survivors with the others");

template <class T>
struct DetectionShared {
  Rank<T> chunk[kImageBlock];
  Aligned<Box<T>> boxes[kStagedBoxes];
  int groups[kStagedBoxes];
  unsigned long long suppressed_by[kRound];
  unsigned label_bits[kImageBlock / kWarp][kWarp];
  int filled;
};

template <class T, class Source>
class ImageDetector {
 public:
  __device__ ImageDetector(const Source& source, const Detections<T>& detections, const CandidateLists<T>& lists,
                           int classes, bool cuts_classes, DetectionShared<T>& shared)
      : source_(source),
        output_(detections),
        shared_(shared),
        ranks_(lists.ranks + blockIdx.x * lists.room),
        seen_(cuts_classes ? lists.counters + blockIdx.x * lists.counters_per_image + 1 : nullptr),
        classes_(classes),
        listed_(int(smaller<int64_t>(lists.counters[blockIdx.x * lists.counters_per_image], lists.room))),
        remaining_(listed_) {}

  __device__ void run() {
    // Pruning tests every remaining candidate, which pays only when chunks come up nearly empty and the end is far.
    constexpr int kPruneFactor = 8;
    // How many more of the ranked candidates may take part. None can be pruned while that may run out.
    int quota = int(output_.max_candidates);
    while (remaining_ > 0 && quota > 0 && kept_ < output_.capacity) {
      const int before = remaining_;
      const Rank<T> rank = next_chunk();
      const Candidate candidate = read(int(threadIdx.x) < quota ? rank : 0);
      quota -= before - remaining_;
      const bool allowed = !seen_ || within_top_k(candidate);
      const bool alive = !is_suppressed(candidate, candidate.rank && allowed && is_finite(candidate.shape.box));
      const int survivors = __syncthreads_count(alive);
      suppress_chunk(candidate, alive);
      if (remaining_ > kImageBlock && remaining_ <= quota && survivors * kPruneFactor < kImageBlock &&
          survivors < output_.capacity - kept_) {
        prune();
      }
    }
    for (int64_t slot = kept_ + threadIdx.x; slot < output_.capacity; slot += kImageBlock) write(slot, {}, 0, -1, -1);
    if (threadIdx.x == 0) output_.counts[blockIdx.x] = kept_;
  }

 private:
  struct Candidate {
    Rank<T> rank;
    int row, label, group;
    NmsBox<T> shape;
  };

  __device__ Candidate read(Rank<T> rank) const {
    const int index = rank ? index_of(rank) : 0, row = index / classes_, label = index % classes_;
    const Box<T> box = rank ? source_.box(blockIdx.x, row, label) : nowhere<T>();
    return {rank, row, label, group_of(label), {box, output_.overlap}};
  }

  __device__ int group_of(int label) const { return output_.class_agnostic ? 0 : label; }

  __device__ Rank<T> if_remaining(Rank<T> rank) const { return rank < taken_from_ ? rank : 0; }

  __device__ void write(int64_t slot, const Box<T>& box, T score, int label, int row) const {
    slot += blockIdx.x * output_.capacity;
    store(output_.boxes + slot, box);
    output_.scores[slot] = score;
    output_.labels[slot] = label;
    output_.indices[slot] = row;
  }

  // This thread's candidate among the best that remain, in order, or 0.
  __device__ Rank<T> next_chunk() {
    const auto rank_at = [this](int index) { return if_remaining(ranks_[index]); };
    const Rank<T> cut = remaining_ > kImageBlock ? find_cut<T>(listed_, rank_at, kImageBlock / 2, kImageBlock) : 1;
    if (threadIdx.x == 0) shared_.filled = 0;
    __syncthreads();
    for_each_item(listed_, rank_at, [&](int, Rank<T> rank) {
      if (rank >= cut) shared_.chunk[atomicAdd(&shared_.filled, 1)] = rank;
    });
    __syncthreads();
    const int count = shared_.filled;
    taken_from_ = cut;
    remaining_ -= count;
    return block_sort(int(threadIdx.x) < count ? shared_.chunk[threadIdx.x] : 0, count, shared_.chunk);
  }

  // Counts the better candidates of the same class. Each warp publishes its labels bit by bit, so that a thread
  // compares with 32 of them at once.
  __device__ bool within_top_k(const Candidate& candidate) {
    const int bits = kWarp - __clz(classes_ - 1);
    for (int bit = 0; bit < bits; ++bit) {
      const unsigned plane = vote(candidate.label >> bit & 1);
      if (lane() == 0) shared_.label_bits[warp()][bit] = plane;
    }
    int better = seen_[candidate.label];
    __syncthreads();
    for (int other = 0; other <= warp(); ++other) {
      unsigned same = other == warp() ? lanes_below() : kAllLanes;
      for (int bit = 0; bit < bits; ++bit) same &= shared_.label_bits[other][bit] ^ ((candidate.label >> bit & 1) - 1);
      better += __popc(same);
    }
    if (candidate.rank) atomicAdd(seen_ + candidate.label, 1);
    return better < output_.top_k;
  }

  __device__ void stage(int slot, const Box<T>& box, int group) {
    shared_.boxes[slot] = {box};
    shared_.groups[slot] = group;
  }

  __device__ bool may_be_suppressed_by(const Candidate& candidate, int slot) const {
    return (shared_.groups[slot] == candidate.group) &
           candidate.shape.may_be_suppressed_by(load(&shared_.boxes[slot].value));
  }

  __device__ bool is_suppressed_by(const Candidate& candidate, int slot) const {
    return candidate.shape.is_suppressed_by(load(&shared_.boxes[slot].value));
  }

  // The cheap test has no branch, and gathers each lane's few near boxes so that the lanes divide at the same time.
  __device__ bool is_suppressed_by_any(const Candidate& candidate, int first, int end) const {
    for (; first < end; first += kScreened) {
      unsigned near = 0;
#pragma unroll
      for (int step = 0; step < kScreened; ++step)
        near |= unsigned(may_be_suppressed_by(candidate, first + step)) << step;
      for (near &= (1u << smaller(end - first, kScreened)) - 1; near; near &= near - 1) {
        if (is_suppressed_by(candidate, first + __ffs(near) - 1)) return true;
      }
    }
    return false;
  }

  // Whether the candidate is not `alive`, or a detection so far suppresses it.
  __device__ bool is_suppressed(const Candidate& candidate, bool alive) {
    for (int base = 0; base < kept_; base += kStagedBoxes) {
      const int count = smaller(kept_ - base, kStagedBoxes);
      __syncthreads();
      if (int(threadIdx.x) < count) {
        const int64_t slot = blockIdx.x * output_.capacity + base + threadIdx.x;
        stage(threadIdx.x, load(output_.boxes + slot), group_of(int(output_.labels[slot])));
      }
      __syncthreads();
      alive = alive && !is_suppressed_by_any(candidate, 0, count);
    }
    return !alive;
  }

  // Which of the `count` staged survivors the greedy rule keeps.
  __device__ unsigned long long kept_in_round(int count) {
    for (int slot = warp(); slot < count; slot += kImageBlock / kWarp) {
      const Candidate staged{0, 0, 0, shared_.groups[slot], {load(&shared_.boxes[slot].value), output_.overlap}};
      const auto suppresses = [&](int other) {
        return other < slot && may_be_suppressed_by(staged, other) && is_suppressed_by(staged, other);
      };
      const unsigned long long low = vote(suppresses(lane())), high = vote(suppresses(kWarp + lane()));
      if (lane() == 0) shared_.suppressed_by[slot] = high << kWarp | low;
    }
    __syncthreads();
    // Each pass decides at least one more survivor, and the fixed point is the greedy answer.
    unsigned long long kept = 0, previous;
    do {
      previous = kept;
      const auto stays = [&](int slot) { return slot < count && !(shared_.suppressed_by[slot] & previous); };
      const unsigned long long low = vote(stays(lane())), high = vote(stays(kWarp + lane()));
      kept = high << kWarp | low;
    } while (kept != previous);
    return kept;
  }

  // Staged slots below kRound hold a round's survivors, and those above the ones that it keeps.
  __device__ void suppress_chunk(const Candidate& candidate, bool alive) {
    while (true) {
      const auto [position, survivors] = block_scan(alive);
      if (survivors == 0) return;
      const bool in_round = alive && position < kRound;
      if (in_round) stage(position, candidate.shape.box, candidate.group);
      __syncthreads();
      const unsigned long long kept = kept_in_round(smaller(survivors, kRound));
      if (in_round && (kept >> position & 1)) {
        const int better = __popcll(kept & ((1ull << position) - 1));
        stage(kRound + better, candidate.shape.box, candidate.group);
        if (kept_ + better < output_.capacity) {
          write(kept_ + better, candidate.shape.box, value_of<T>(candidate.rank), candidate.label, candidate.row);
        }
      }
      kept_ = int(smaller<int64_t>(kept_ + __popcll(kept), output_.capacity));
      __syncthreads();
      if (survivors <= kRound || kept_ == output_.capacity) return;
      alive = alive && !in_round && !is_suppressed_by_any(candidate, kRound, kRound + __popcll(kept));
    }
  }

  // Shrinks the list to the candidates that can still matter. With `top_k`, a suppressed one still takes up a place.
  __device__ void prune() {
    int length = 0;
    for (int base = 0; base < listed_; base += kImageBlock) {
      const int index = base + threadIdx.x;
      const Candidate candidate = read(index < listed_ ? if_remaining(ranks_[index]) : 0);
      const bool matters = seen_ ? candidate.rank && seen_[candidate.label] < output_.top_k
                                 : !is_suppressed(candidate, is_finite(candidate.shape.box));
      const Scan scan = block_scan(matters);
      if (matters) ranks_[length + scan.before] = candidate.rank;
      length += scan.total;
    }
    listed_ = remaining_ = length;
    __syncthreads();
  }

  const Source& source_;
  const Detections<T>& output_;
  DetectionShared<T>& shared_;
  Rank<T>* const ranks_;
  int* const seen_;  // candidates so far per class, or null without `top_k`
  const int classes_;
  int listed_, remaining_, kept_ = 0;
  Rank<T> taken_from_ = ~Rank<T>(0);
};

template <class T, class Source>
__global__ void __launch_bounds__(kImageBlock)
    detection_kernel(Source source, Detections<T> detections, CandidateLists<T> lists, int classes, bool cuts_classes) {
  __shared__ DetectionShared<T> shared;
  ImageDetector<T, Source>(source, detections, lists, classes, cuts_classes, shared).run();
}

struct DetectionShape {
  int64_t batch, rows, classes;
  int64_t most_per_row;  // that can pass the threshold
};

template <class T, class Source, class ListCandidates>
void detect(Device& device, const Source& source, const DetectionShape& shape, const Detections<T>& detections,
            ListCandidates list_candidates) {
  const bool cuts_classes = detections.top_k < shape.rows;
  const CandidateLists<T> lists(device, shape.batch, shape.rows * shape.most_per_row, cuts_classes ? shape.classes : 0);
  list_candidates(lists);
  device.launch(detection_kernel<T, Source>, shape.batch, kImageBlock, source, detections, lists, int(shape.classes),
                cuts_classes);
}

template <class T, class Boxes, class Scores>
void detect_from_scores(Device& device, const Boxes& boxes, const Scores& source, int64_t batch, int64_t rows,
                        int64_t classes, const Detections<T>& detections) {
  detect(device, boxes, {batch, rows, classes, classes}, detections, [&](const CandidateLists<T>& lists) {
    const int scores = int(rows * classes), tiles = int(divide_up(scores, kBlock * kScoresPerThread));
    device.launch(score_candidates_kernel<T, Scores>, batch * tiles, kBlock, source, scores, tiles,
                  detections.score_threshold, lists);
  });
}

}  // namespace fastdet::cuda
