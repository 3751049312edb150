// multiclass_nms and ssd_detect, as Predictions for cpu_detector.cpp.
//
// A class's softmax score is at most exp(its logit - the background's). So SSD's rows are first screened by their
// highest logit, at memory speed, and only those that pass get exponentials. Only candidates' boxes are decoded.
#include "ops/detection/cpu.h"

#include "core/cpu/softmax.h"

namespace fastdet::FASTDET_ISA {
namespace {

template <class T, class S>
class ScoredBoxes final : public Predictions<T> {
 public:
  explicit ScoredBoxes(const MulticlassNms<T, S>& problem)
      : Predictions<T>(problem.batch, problem.rows, problem.classes), problem_(problem) {}

  int64_t find_passing(int64_t image, int64_t begin, int64_t end, Lanes<T>*, PassingRows<T> passing) const override {
    const int64_t classes = problem_.classes;
    const Strided<const S, 2> matrix = problem_.scores[image];
    for (int64_t first = begin; first < end; first += kLanes<T>) {
      passing.add(counting_from<Integer<T>>(first), consecutive_rows<T>(matrix, first, end).highest(0, classes),
                  end - first);
    }
    return passing.count;
  }

  const Lanes<T>* scores(int64_t image, const Integer<T>* list, int64_t count, Lanes<T>* tile) const override {
    listed_rows<T>(problem_.scores[image], list, count).read(problem_.classes, tile);
    return tile;
  }

  void boxes(int64_t image, const Integer<T>* list, int64_t count, Box<T>* boxes) const override {
    const Strided<const T, 2> all = problem_.boxes[image];
    for (int64_t index = 0; index < count; ++index) boxes[index] = row_as<Box, T>(all[list[index]]);
  }

 private:
  const MulticlassNms<T, S>& problem_;
};

template <class T, class S>
class SsdPredictions final : public Predictions<T> {
 public:
  SsdPredictions(const SsdOutputs<T, S>& outputs, T threshold)
      : Predictions<T>(outputs.batch, outputs.prior_count, outputs.columns - 1),
        outputs_(outputs),
        least_lead_(threshold > T(kLeastScreened) ? logarithm(threshold) - T(kMargin) : -kInfinity<T>) {}

  int64_t find_passing(int64_t image, int64_t begin, int64_t end, Lanes<T>* tile,
                       PassingRows<T> passing) const override {
    constexpr int kStep = kLanes<T>;
    const int64_t columns = outputs_.columns;
    const Strided<const S, 2> logits = outputs_.logits[image];
    const auto add_waiting = [&](const Integer<T>* list, int64_t size) {
      passing.add(load(list), highest_column(scores(image, list, size, tile), columns - 1), size);
    };
    Integer<T> waiting[2 * kStep] = {};
    int64_t count = 0;
    for (int64_t first = begin; first < end; first += kStep) {
      const TileRows<T, S> rows = consecutive_rows<T>(logits, first, end);
      const Lanes<T> lead = rows.highest(1, columns) - rows.column(0);
      const LaneSet promising = lanes_where(lead >= least_lead_) & first_lanes<T>(end - first);

      store_packed(waiting + count, counting_from<Integer<T>>(first), promising);
      count += size_of(promising);
      if (count < kStep) continue;
      add_waiting(waiting, kStep);
      store(waiting, load(waiting + kStep));
      count -= kStep;
    }
    if (count > 0) add_waiting(waiting, count);
    return passing.count;
  }

  const Lanes<T>* scores(int64_t image, const Integer<T>* list, int64_t count, Lanes<T>* tile) const override {
    const int64_t columns = outputs_.columns;
    listed_rows<T>(outputs_.logits[image], list, count).read(columns, tile);
    const Lanes<T> inverse_sum = 1 / exponentiate<T>(tile, columns).sum;
    for (int64_t column = 1; column < columns; ++column) tile[column] *= inverse_sum;
    return tile + 1;
  }

  void boxes(int64_t image, const Integer<T>* list, int64_t count, Box<T>* boxes) const override {
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      const auto offsets =
          listed_rows<T>(outputs_.offsets[image], list + first, count - first).template tile<Centred>();
      const auto priors = listed_rows<T>(outputs_.priors, list + first, count - first).template tile<Centred>();
      store_tile(boxes + first, decode(offsets, priors, outputs_.variances));
    }
  }

 private:
  // The screen allows this much for rounding, in logits, and is off where scores near the threshold might underflow.
  static constexpr double kMargin = 1e-3, kLeastScreened = 1e-30;

  const SsdOutputs<T, S>& outputs_;
  const T least_lead_;
};

template <class T, class S>
void solve(const MulticlassNms<T, S>& problem) {
  detect(ScoredBoxes<T, S>(problem), problem.detections);
}

template <class T, class S>
void solve(const SsdDetect<T, S>& problem) {
  detect(SsdPredictions<T, S>(problem.outputs, problem.detections.score_threshold), problem.detections);
}

}  // namespace

}  // namespace fastdet::FASTDET_ISA

FASTDET_STORAGE_KERNELS(MulticlassNms)
FASTDET_STORAGE_KERNELS(SsdDetect)
