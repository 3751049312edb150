// multiclass_nms and ssd_detect, as sources of scores and boxes for cuda.cuh.
#include "ops/detection/cuda.cuh"

namespace fastdet::cuda {
namespace {

template <class T, class S>
__global__ void __launch_bounds__(kBlock)
    softmax_candidates_kernel(SsdOutputs<T, S> outputs, int lanes, int tiles, T threshold, CandidateLists<T> lists) {
  // Keeps the test that skips a division on the safe side of its rounding.
  constexpr double kMargin = 1.001;
  const int64_t image = blockIdx.x / tiles;
  const int row = int((int64_t(blockIdx.x % tiles) * kBlock + threadIdx.x) >> (__ffs(lanes) - 1));
  const int columns = int(outputs.columns), own_columns = row < outputs.prior_count ? columns : 0;
  const Strided<const S, 1> logits = outputs.logits[image][own_columns ? row : 0];
  const Softmax<T> softmax = row_softmax<T>(logits, own_columns, lanes);
  const auto may_pass = [&](T logit) {
    return exponential(logit - softmax.peak) * T(kMargin) >= threshold * softmax.sum;
  };
  const bool promising = may_pass(softmax.best_foreground);
  if (!vote(promising)) return;

  for (int base = 0; base < columns; base += kColumnsPerLane * lanes) {
    const HeldLogits<T> held(logits, promising ? own_columns : 0, lanes, base);
    Rank<T> found[kColumnsPerLane] = {};
#pragma unroll
    for (int slot = 0; slot < kColumnsPerLane; ++slot) {
      const int column = held.column(slot);
      if (!promising || column == 0 || column >= own_columns || !may_pass(held.values[slot])) continue;
      const T score = softmax.probability(held.values[slot]);
      if (score > threshold) found[slot] = rank_of(score, row * (columns - 1) + column - 1);
    }
    lists.append(image, found);
  }
}

// A group of lanes finds each row's first highest score.
template <class T, class S>
__global__ void __launch_bounds__(kBlock)
    best_class_candidates_kernel(MulticlassNms<T, S> problem, int lanes, int tiles, CandidateLists<T> lists) {
  const int64_t image = blockIdx.x / tiles;
  const int row = int((int64_t(blockIdx.x % tiles) * kBlock + threadIdx.x) >> (__ffs(lanes) - 1));
  const int classes = row < problem.rows ? int(problem.classes) : 0, first = lane() & (lanes - 1);
  const Strided<const S, 1> scores = problem.scores[image][classes ? row : 0];
  T highest = problem.detections.score_threshold;
  int best_label = -1;
#pragma unroll 8
  for (int label = first; label < classes; label += lanes) {
    if (const T score = T(scores[label]); score > highest) highest = score, best_label = label;
  }
  const Rank<T> best = warp_max(best_label < 0 ? 0 : rank_of(highest, row * classes + best_label), lanes);
  const Rank<T> found[] = {first == 0 ? best : 0};
  lists.append(image, found);
}

template <class T>
struct BoxSource : GivenBoxes<T> {
  __device__ Box<T> box(int64_t image, int row, int label) const {
    return this->to_corners(load_row<Box, T>(this->of_class(image, label), row));
  }
};

template <class T, class S>
struct ContiguousScores {
  Strided<const S, 3> scores;

  __device__ IndexedScore<T> score(int64_t image, int position) const {
    return {T(scores[image].data[position]), position};
  }
};

// Neighbouring threads take neighbouring rows of a channels-first matrix, and otherwise neighbouring classes.
template <class T, class S>
struct StridedScores {
  Strided<const S, 3> scores;
  int rows, classes;

  __device__ IndexedScore<T> score(int64_t image, int position) const {
    const bool rows_first = scores.strides[1] < scores.strides[2];
    const unsigned run = rows_first ? rows : classes, outer = position / run, inner = position % run;
    const int row = rows_first ? inner : outer, label = rows_first ? outer : inner;
    return {T(scores[image][row][label]), row * classes + label};
  }
};

template <class T, class S>
void solve(Device& device, const MulticlassNms<T, S>& problem) {
  const Strided<const S, 3> scores = problem.scores;
  const BoxSource<T> boxes{problem.boxes};
  if (problem.best_class_only) {
    const DetectionShape shape{problem.batch, problem.rows, problem.classes, 1};
    return detect(device, boxes, shape, problem.detections, [&](const CandidateLists<T>& lists) {
      const int lanes = scores.strides[1] < scores.strides[2] ? 1 : lanes_per_row(problem.classes);
      const int tiles = int(divide_up(problem.rows * lanes, kBlock));
      device.launch(best_class_candidates_kernel<T, S>, problem.batch * tiles, kBlock, problem, lanes, tiles, lists);
    });
  }
  const auto detect_from = [&](const auto& source) {
    detect_from_scores(device, boxes, source, problem.batch, problem.rows, problem.classes, problem.detections);
  };
  if (scores.strides[1] == problem.classes && scores.strides[2] == 1)
    return detect_from(ContiguousScores<T, S>{scores});
  detect_from(StridedScores<T, S>{scores, int(problem.rows), int(problem.classes)});
}

template <class T, class S>
struct SsdBoxes : SsdOutputs<T, S> {
  __device__ Box<T> box(int64_t image, int row, int) const {
    return decode(load_row<Centred, T>(this->offsets[image], row), load_row<Centred, T>(this->priors, row),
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

}  // namespace
}  // namespace fastdet::cuda

FASTDET_STORAGE_KERNELS(MulticlassNms)
FASTDET_STORAGE_KERNELS(SsdDetect)
