// The second half of detection: one block per image turns its candidates into detections.
//
// The block selects the next best thousand candidates, sorts and decodes just those, and drops the ones that earlier
// detections suppress. Then, 64 survivors at a time, it settles their conflicts with bit masks and tests the others
// against the winners. It stops at `max_detections`, so most candidates are never sorted or decoded.
#pragma once

#include "candidates.cuh"
#include "geometry.cuh"
#include "yolo_math.h"

namespace fastdet::cuda {

constexpr int kRound = 2 * kWarp;  // survivors settled together
constexpr int kRivalTile = 256;    // detections staged in shared memory at a time
constexpr int kSuspects = 16;      // rivals screened together
static_assert(kRound == 2 * kImageBlock / kWarp, "each warp compares two survivors with the others");

template <class T>
struct DetectionShared {
  Rank<T> chunk[kImageBlock];
  Aligned<Box<T>> boxes[kRivalTile];
  int groups[kRivalTile];
  unsigned long long beaten_by[kRound];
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
    while (remaining_ > 0 && kept_ < output_.capacity) {
      const Candidate candidate = read(next_chunk());
      const bool allowed = !seen_ || within_top_k(candidate);
      const bool alive = !is_suppressed(candidate, candidate.rank && allowed && is_finite(candidate.shape.box));
      const int survivors = __syncthreads_count(alive);
      settle(candidate, alive);
      if (remaining_ > kImageBlock && survivors * kPruneFactor < kImageBlock && survivors < output_.capacity - kept_) {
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
    Suppressible<T> shape;
  };

  __device__ Candidate read(Rank<T> rank) const {
    const int index = rank ? index_of(rank) : 0, row = index / classes_, label = index % classes_;
    const Box<T> box = rank ? source_.box(blockIdx.x, row) : nowhere<T>();
    return {rank, row, label, group_of(label), {box, output_.iou_threshold}};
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

  __device__ bool may_yield(const Candidate& candidate, int slot) const {
    return (shared_.groups[slot] == candidate.group) & candidate.shape.may_yield_to(load(&shared_.boxes[slot].value));
  }

  __device__ bool yields(const Candidate& candidate, int slot) const {
    return candidate.shape.yields_to(load(&shared_.boxes[slot].value));
  }

  // The cheap test has no branch, and gathers each lane's few suspects so that the lanes divide at the same time.
  __device__ bool yields_to_any(const Candidate& candidate, int first, int end) const {
    for (; first < end; first += kSuspects) {
      unsigned suspects = 0;
#pragma unroll
      for (int step = 0; step < kSuspects; ++step) suspects |= unsigned(may_yield(candidate, first + step)) << step;
      for (suspects &= (1u << smaller(end - first, kSuspects)) - 1; suspects; suspects &= suspects - 1) {
        if (yields(candidate, first + __ffs(suspects) - 1)) return true;
      }
    }
    return false;
  }

  // Whether the candidate is not `alive`, or a detection so far suppresses it.
  __device__ bool is_suppressed(const Candidate& candidate, bool alive) {
    for (int base = 0; base < kept_; base += kRivalTile) {
      const int count = smaller(kept_ - base, kRivalTile);
      __syncthreads();
      if (int(threadIdx.x) < count) {
        const int64_t slot = blockIdx.x * output_.capacity + base + threadIdx.x;
        stage(threadIdx.x, load(output_.boxes + slot), group_of(int(output_.labels[slot])));
      }
      __syncthreads();
      alive = alive && !yields_to_any(candidate, 0, count);
    }
    return !alive;
  }

  // Which of the `count` staged survivors the greedy rule keeps.
  __device__ unsigned long long winners_of_round(int count) {
    for (int slot = warp(); slot < count; slot += kImageBlock / kWarp) {
      const Candidate staged{0, 0, 0, shared_.groups[slot], {load(&shared_.boxes[slot].value), output_.iou_threshold}};
      const auto beats = [&](int rival) { return rival < slot && may_yield(staged, rival) && yields(staged, rival); };
      const unsigned long long low = vote(beats(lane())), high = vote(beats(kWarp + lane()));
      if (lane() == 0) shared_.beaten_by[slot] = high << kWarp | low;
    }
    __syncthreads();
    // Each pass settles at least one more survivor, and the fixed point is the greedy answer.
    unsigned long long winners = 0, previous;
    do {
      previous = winners;
      const auto stays = [&](int slot) { return slot < count && !(shared_.beaten_by[slot] & previous); };
      const unsigned long long low = vote(stays(lane())), high = vote(stays(kWarp + lane()));
      winners = high << kWarp | low;
    } while (winners != previous);
    return winners;
  }

  // Staged slots below kRound hold a round's survivors, and those above its winners.
  __device__ void settle(const Candidate& candidate, bool alive) {
    while (true) {
      const auto [place, survivors] = block_scan(alive);
      if (survivors == 0) return;
      const bool in_round = alive && place < kRound;
      if (in_round) stage(place, candidate.shape.box, candidate.group);
      __syncthreads();
      const unsigned long long winners = winners_of_round(smaller(survivors, kRound));
      if (in_round && (winners >> place & 1)) {
        const int better = __popcll(winners & ((1ull << place) - 1));
        stage(kRound + better, candidate.shape.box, candidate.group);
        if (kept_ + better < output_.capacity) {
          write(kept_ + better, candidate.shape.box, value_of<T>(candidate.rank), candidate.label, candidate.row);
        }
      }
      kept_ = int(smaller<int64_t>(kept_ + __popcll(winners), output_.capacity));
      __syncthreads();
      if (survivors <= kRound || kept_ == output_.capacity) return;
      alive = alive && !in_round && !yields_to_any(candidate, kRound, kRound + __popcll(winners));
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

template <class T, class Source>
void detect_from_scores(Device& device, const Source& source, int64_t batch, int64_t rows, int64_t classes,
                        const Detections<T>& detections) {
  detect(device, source, {batch, rows, classes, classes}, detections, [&](const CandidateLists<T>& lists) {
    const int scores = int(rows * classes), tiles = int(divide_up(scores, kBlock * kScoresPerThread));
    device.launch(score_candidates_kernel<T, Source>, batch * tiles, kBlock, source, scores, tiles,
                  detections.score_threshold, lists);
  });
}

template <class T>
struct GivenBoxes {
  const Box<T>* boxes;
  int64_t rows;

  __device__ Box<T> box(int64_t image, int row) const { return load(boxes + image * rows + row); }
};

template <class T, class S>
struct GivenScores : GivenBoxes<T> {
  const S* scores;
  int64_t classes;

  __device__ T score(int64_t image, int index) const { return T(scores[image * this->rows * classes + index]); }
};

template <class T, class S>
void solve(Device& device, const MulticlassNms<T, S>& problem) {
  const GivenScores<T, S> source{{problem.boxes, problem.rows}, problem.scores, problem.classes};
  detect_from_scores(device, source, problem.batch, problem.rows, problem.classes, problem.detections);
}

template <class T, class S>
struct SsdBoxes : SsdOutputs<T, S> {
  __device__ Box<T> box(int64_t image, int row) const {
    return decode(load_offsets<T>(this->offsets, image * this->prior_count + row), load(this->priors + row),
                  this->variances);
  }
};

template <class T, class S>
void solve(Device& device, const SsdDetect<T, S>& problem) {
  const SsdOutputs<T, S>& outputs = problem.outputs;
  const T threshold = problem.detections.score_threshold;
  // A row's probabilities add up to 1, give or take rounding, which bounds how many can pass.
  const double classes = double(outputs.columns - 1), most = threshold > 0 ? 1.1 / threshold + 1 : classes;
  const DetectionShape shape{outputs.batch, outputs.prior_count, int64_t(classes), int64_t(smaller(most, classes))};
  detect(device, SsdBoxes<T, S>{outputs}, shape, problem.detections, [&](const CandidateLists<T>& lists) {
    const int lanes = lanes_per_row(outputs.columns), tiles = int(divide_up(outputs.prior_count * lanes, kBlock));
    device.launch(softmax_candidates_kernel<T, S>, outputs.batch * tiles, kBlock, outputs, lanes, tiles, threshold,
                  lists);
  });
}

template <class T>
struct YoloCandidates {
  const T* predictions;
  int size, classes, boxes;

  __device__ const T* cell_of(int64_t image, int row) const {
    return predictions + (image * size * size + row / boxes) * (classes + kYoloBoxSlots * boxes);
  }

  __device__ const T* slots_of(int64_t image, int row) const {
    return cell_of(image, row) + classes + row % boxes * kYoloBoxSlots;
  }

  __device__ T score(int64_t image, int index) const {
    return yolo_score(slots_of(image, index / classes)[0], cell_of(image, index / classes)[index % classes]);
  }

  __device__ Box<T> box(int64_t image, int row) const {
    return yolo_box(yolo_slots(slots_of(image, row)), T(row / boxes % size), T(row / boxes / size), T(size));
  }
};

template <class T>
void solve(Device& device, const YoloDetect<T>& problem) {
  const YoloGrid& grid = problem.grid;
  const YoloCandidates<T> source{problem.predictions, int(grid.size), int(grid.classes), int(grid.boxes)};
  detect_from_scores(device, source, grid.batch, grid.size * grid.size * grid.boxes, grid.classes, problem.detections);
}

}  // namespace fastdet::cuda
