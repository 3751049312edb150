// multiclass_nms and ssd_detect, as Scenes for detector.cpp.
//
// A class's softmax score is at most exp(its logit - the background's). So SSD's rows are first screened by their
// highest logit, at memory speed, and only those that pass get exponentials. Only candidates' boxes are decoded.
#include "detection.h"

namespace fastdet::FASTDET_ISA {
namespace {

template <class T, class S>
class ScoredBoxes final : public Scene<T> {
 public:
  explicit ScoredBoxes(const MulticlassNms<T, S>& problem)
      : Scene<T>(problem.batch, problem.rows, problem.classes), problem_(problem) {}

  int64_t find_live(int64_t image, int64_t begin, int64_t end, Lanes<T>*, LiveRows<T> live) const override {
    const int64_t classes = problem_.classes;
    const S* matrix = scores_of(image);
    for (int64_t first = begin; first < end; first += kLanes<T>) {
      live.add(counting_from<Integer<T>>(first), consecutive_rows<T>(matrix, classes, first, end).highest(0, classes),
               end - first);
    }
    return live.count;
  }

  const Lanes<T>* scores(int64_t image, const Integer<T>* list, int64_t count, Lanes<T>* tile) const override {
    listed_rows<T>(scores_of(image), problem_.classes, list, count).read(problem_.classes, tile);
    return tile;
  }

  void boxes(int64_t image, const Integer<T>* list, int64_t count, Box<T>* boxes) const override {
    const Box<T>* all = problem_.boxes + image * problem_.rows;
    for (int64_t index = 0; index < count; ++index) boxes[index] = all[list[index]];
  }

 private:
  const S* scores_of(int64_t image) const { return problem_.scores + image * problem_.rows * problem_.classes; }

  const MulticlassNms<T, S>& problem_;
};

template <class T, class S>
class SsdScene final : public Scene<T> {
 public:
  SsdScene(const SsdOutputs<T, S>& outputs, T threshold)
      : Scene<T>(outputs.batch, outputs.prior_count, outputs.columns - 1),
        outputs_(outputs),
        least_lead_(threshold > T(kLeastScreened) ? logarithm(threshold) - T(kMargin) : -kInfinity<T>) {}

  int64_t find_live(int64_t image, int64_t begin, int64_t end, Lanes<T>* tile, LiveRows<T> live) const override {
    constexpr int kStep = kLanes<T>;
    const int64_t columns = outputs_.columns;
    const S* logits = logits_of(image);
    const auto add_waiting = [&](const Integer<T>* list, int64_t size) {
      live.add(load(list), highest_column(scores(image, list, size, tile), columns - 1), size);
    };
    Integer<T> waiting[2 * kStep] = {};
    int64_t count = 0;
    for (int64_t first = begin; first < end; first += kStep) {
      const TileRows<T, S> rows = consecutive_rows<T>(logits, columns, first, end);
      const Lanes<T> lead = rows.highest(1, columns) - rows.column(0);
      const LaneSet passing = lanes_where(lead >= least_lead_) & first_lanes<T>(end - first);

      store_packed(waiting + count, counting_from<Integer<T>>(first), passing);
      count += size_of(passing);
      if (count < kStep) continue;
      add_waiting(waiting, kStep);
      store(waiting, load(waiting + kStep));
      count -= kStep;
    }
    if (count > 0) add_waiting(waiting, count);
    return live.count;
  }

  const Lanes<T>* scores(int64_t image, const Integer<T>* list, int64_t count, Lanes<T>* tile) const override {
    const int64_t columns = outputs_.columns;
    listed_rows<T>(logits_of(image), columns, list, count).read(columns, tile);
    const Lanes<T> inverse_sum = 1 / exponentiate<T>(tile, columns).sum;
    for (int64_t column = 1; column < columns; ++column) tile[column] *= inverse_sum;
    return tile + 1;
  }

  void boxes(int64_t image, const Integer<T>* list, int64_t count, Box<T>* boxes) const override {
    const S* offsets = outputs_.offsets + image * outputs_.prior_count * 4;
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      const auto tile = listed_rows<T>(offsets, 4, list + first, count - first).template four_columns<Centred>();
      store_tile(boxes + first,
                 decode(tile, listed_tile(outputs_.priors, list + first, count - first), outputs_.variances));
    }
  }

 private:
  // The screen allows this much for rounding, in logits, and is off where scores near the threshold might underflow.
  static constexpr double kMargin = 1e-3, kLeastScreened = 1e-30;

  const S* logits_of(int64_t image) const { return outputs_.logits + image * outputs_.prior_count * outputs_.columns; }

  const SsdOutputs<T, S>& outputs_;
  const T least_lead_;
};

template <class T, class S>
void solve(const MulticlassNms<T, S>& problem) {
  detect(ScoredBoxes<T, S>(problem), problem.detections);
}

template <class T, class S>
void solve(const SsdDetect<T, S>& problem) {
  detect(SsdScene<T, S>(problem.outputs, problem.detections.score_threshold), problem.detections);
}

}  // namespace

FASTDET_STORAGE_KERNELS(MulticlassNms)
FASTDET_STORAGE_KERNELS(SsdDetect)

}  // namespace fastdet::FASTDET_ISA
