// multiclass_nms and ssd_detect, as Predictions for cpu_detector.cpp.
//
// A class's softmax score is at most exp(its logit - the background's). So SSD's rows are first screened by their
// highest logit, at memory speed. Those that pass get a tight bound on their best score, which needs no exponential.
// Only the rows that the detector then asks for get exact scores, and only candidates' boxes are decoded.
#include "ops/detection/cpu.h"

#include "core/cpu/softmax.h"

namespace fastdet::FASTDET_ISA {
namespace {

// A channels-first matrix is read this many rows and columns at a time: long runs, and few enough for the prefetcher.
constexpr int64_t kBlockRows = 1024, kBlockColumns = 8;

// Of the rows from `first` to `end`, as many as make whole tiles in one block, if the matrix is channels first.
template <class T, class S>
int64_t block_rows(Strided<const S, 2> matrix, int64_t first, int64_t end) {
  return matrix.strides[0] == 1 ? at_most(end - first, kBlockRows) / kLanes<T> * kLanes<T> : 0;
}

// Writes the highest value of each of a block's rows, ignoring NaN. Columns are taken `width` at a time, and
// `visit(part, row, highest)` sees each part's result for each tile.
template <class T, class S, class Visit>
FASTDET_INLINE void highest_in_block(Strided<const S, 2> block, int64_t rows, int64_t columns, int64_t width,
                                     T* highest, Visit visit) {
  fill(highest, rows, -kInfinity<T>);
  for (int64_t first = 0, part = 0; first < columns; first += width, ++part) {
    const int64_t end = at_most(first + width, columns);
    for (int64_t row = 0; row < rows; row += kLanes<T>) {
      Lanes<T> best = broadcast(-kInfinity<T>);
      for (int64_t column = first; column < end; ++column)
        best = at_least(best, load_as<T>(block.data + column * block.strides[1] + row));
      store(highest + row, at_least(load(highest + row), best));
      visit(part, row, best);
    }
  }
}

// In a channels-first matrix each of a row's scores is in another cache line, so reading a row again is dear. The first
// pass cuts the classes into at most 31 parts, and notes with a bit for each where a row has scores that pass.
template <class T, class S>
class ScoredBoxes final : public Predictions<T> {
 public:
  explicit ScoredBoxes(const MulticlassNms<T, S>& problem)
      : Predictions<T>(problem.batch, problem.rows, problem.classes),
        problem_(problem),
        part_width_(at_least(divide_up(problem.classes, 31), kBlockColumns)) {}

  int64_t find_passing(int64_t image, int64_t begin, int64_t end, Workspace<T> workspace,
                       PassingRows<T> passing) const override {
    const int64_t classes = problem_.classes;
    const Strided<const S, 2> matrix = problem_.scores[image];
    for (int64_t rows; (rows = block_rows<T>(matrix, begin, end)) > 0; begin += rows) {
      T highest[kBlockRows];
      Integer<T>* notes = workspace.notes + begin;
      fill<Integer<T>>(notes, rows, 0);
      highest_in_block(matrix.from(begin), rows, classes, part_width_, highest,
                       [&](int64_t part, int64_t row, Lanes<T> best) FASTDET_LAMBDA {
                         store(notes + row, load(notes + row) | ((best > passing.threshold) & (1 << part)));
                       });
      for (int64_t row = 0; row < rows; row += kLanes<T>)
        passing.add(counting_from<Integer<T>>(begin + row), load(highest + row), kLanes<T>);
    }
    if (has_notes()) fill<Integer<T>>(workspace.notes + begin, end - begin, INT32_MAX);
    const auto add_rows = [&](int64_t column_stride) FASTDET_LAMBDA {
      for (int64_t first = begin; first < end; first += kLanes<T>) {
        const TileRows<T, S> rows =
            consecutive_rows<T, S>({matrix.data, {matrix.strides[0], column_stride}}, first, end);
        passing.add(counting_from<Integer<T>>(first), rows.highest(0, classes), end - first);
      }
    };
    matrix.strides[1] == 1 ? add_rows(1) : add_rows(matrix.strides[1]);  // a constant makes a faster loop
    return passing.count;
  }

  const Lanes<T>* scores(int64_t image, const Integer<T>* list, int64_t count, Workspace<T> workspace) const override {
    Lanes<T>* tile = read_scores(image, list, count, workspace);
    if (problem_.best_class_only) keep_first_highest(tile, problem_.classes);
    return tile;
  }

  void boxes(int64_t image, const Integer<T>* list, const int64_t* labels, int64_t count,
             Box<T>* boxes) const override {
    const GivenBoxes<T> all = problem_.boxes;
    for (int64_t index = 0; index < count; ++index) {
      boxes[index] = all.to_corners(row_as<Box, T>(all.of_class(image, labels[index])[list[index]]));
    }
  }

 private:
  Lanes<T>* read_scores(int64_t image, const Integer<T>* list, int64_t count, Workspace<T> workspace) const {
    const int64_t classes = problem_.classes, width = part_width_;
    Lanes<T>* tile = workspace.tile;
    if (!has_notes()) {
      listed_rows<T>(problem_.scores[image], list, count).read(classes, tile);
      return tile;
    }
    fill(tile, classes, broadcast(-kInfinity<T>));
    for (int lane = 0; lane < at_most<int64_t>(count, kLanes<T>); ++lane) {
      const Strided<const S, 1> row = problem_.scores[image][list[lane]];
      for (uint32_t parts = workspace.notes[list[lane]]; parts; parts &= parts - 1) {
        const int64_t first = lowest_of(parts) * width;
        for (int64_t label = first; label < at_most(first + width, classes); ++label) {
          reinterpret_cast<T*>(tile + label)[lane] = widen_value<T>(row[label]);
        }
      }
    }
    return tile;
  }

  static void keep_first_highest(Lanes<T>* tile, int64_t classes) {
    const Lanes<T> none = broadcast(-kInfinity<T>);
    Lanes<T> highest = none;
    for (int64_t label = 0; label < classes; ++label) highest = at_least(highest, tile[label]);
    for (int64_t label = 0; label < classes; ++label) {
      const auto is_first = tile[label] == highest;
      tile[label] = is_first ? highest : none;
      highest = is_first ? none : highest;
    }
  }

  bool has_notes() const { return problem_.scores.strides[1] == 1 && problem_.classes > kBlockColumns; }

  const MulticlassNms<T, S>& problem_;
  const int64_t part_width_;
};

template <class T, class S>
class SsdPredictions final : public Predictions<T> {
 public:
  SsdPredictions(const SsdOutputs<T, S>& outputs, T threshold)
      : Predictions<T>(outputs.batch, outputs.prior_count, outputs.columns - 1),
        outputs_(outputs),
        least_lead_(threshold > T(kLeastScreened) ? logarithm(threshold) - T(kMargin) : -kInfinity<T>) {}

  int64_t find_passing(int64_t image, int64_t begin, int64_t end, Workspace<T> workspace,
                       PassingRows<T> passing) const override {
    constexpr int kStep = kLanes<T>;
    const int64_t columns = outputs_.columns;
    const Strided<const S, 2> logits = outputs_.logits[image];
    Lanes<T>* tile = workspace.tile;
    const auto add_unscreened = [&](int64_t width) FASTDET_LAMBDA {
      Lanes<T> few[kMostUnscreenedColumns] = {};
      for (int64_t first = begin; first < end; first += kStep) {
        read_tile<T>(logits, first, end, width, few);
        passing.add(counting_from<Integer<T>>(first), best_score_bound(few, width), end - first);
      }
      return passing.count;
    };
    // A constant width keeps the tile in registers.
    if (columns <= kMostUnscreenedColumns)
      return columns == 2 ? add_unscreened(2) : columns == 3 ? add_unscreened(3) : add_unscreened(4);
    Integer<T> screened[kBlockRows + 2 * kStep];
    int64_t count = 0;
    for (int64_t first = begin; first < end; first += kBlockRows) {
      const int64_t last = at_most(first + kBlockRows, end);
      count += screen(logits, first, last, screened + count);
      store(screened + count, Integers<T>{});
      int64_t next = 0;
      for (; count - next >= (last < end ? kStep : 1); next += kStep) {
        listed_rows<T>(logits, screened + next, count - next).read(columns, tile);
        passing.add(load(screened + next), best_score_bound(tile, columns), count - next);
      }
      if (last < end) store(screened, load(screened + next));  // less than a tile waits for the next block
      count -= next;
    }
    return passing.count;
  }

  const Lanes<T>* scores(int64_t image, const Integer<T>* list, int64_t count, Workspace<T> workspace) const override {
    const int64_t columns = outputs_.columns;
    Lanes<T>* tile = workspace.tile;
    const Strided<const S, 2> logits = outputs_.logits[image];
    // The rows are scattered, and may be in another thread's cache. The next tile's can arrive during the exponentials.
    for (int64_t next = kLanes<T>; next < at_most<int64_t>(count, 2 * kLanes<T>); ++next) {
      __builtin_prefetch(&logits[list[next]][0]);
      __builtin_prefetch(&logits[list[next]][columns - 1]);
    }
    listed_rows<T>(logits, list, count).read(columns, tile);
    const Lanes<T> inverse_sum = 1 / exponentiate<T>(tile, columns).sum;
    for (int64_t column = 1; column < columns; ++column) tile[column] *= inverse_sum;
    return tile + 1;
  }

  void boxes(int64_t image, const Integer<T>* list, const int64_t*, int64_t count, Box<T>* boxes) const override {
    const Strided<const S, 2> all_offsets = outputs_.offsets[image];
    for (int64_t index = 0; index < count; ++index) __builtin_prefetch(all_offsets[list[index]].data);
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      const auto offsets = listed_rows<T>(all_offsets, list + first, count - first).template tile<Centred>();
      const auto priors = listed_rows<T>(outputs_.priors, list + first, count - first).template tile<Centred>();
      store_tile(boxes + first, decode(offsets, priors, outputs_.variances));
    }
  }

 private:
  // The screen allows this much for rounding, in logits, and is off where scores near the threshold might underflow.
  static constexpr double kMargin = 1e-3, kLeastScreened = 1e-30;

  // With so few, the bound costs no more than the screen.
  static constexpr int64_t kMostUnscreenedColumns = 4;

  // Lists those of a block's rows in which some class leads the background by enough, and counts them.
  int64_t screen(Strided<const S, 2> logits, int64_t first, int64_t end, Integer<T>* list) const {
    constexpr int kStep = kLanes<T>;
    const int64_t columns = outputs_.columns;
    const T least_lead = least_lead_;
    int64_t count = 0;
    const auto add_tile = [&](Lanes<T> highest, Lanes<T> background) FASTDET_LAMBDA {
      const LaneSet lanes = lanes_where(highest - background >= least_lead) & first_lanes<T>(end - first);
      store_packed(list + count, counting_from<Integer<T>>(first), lanes);
      count += size_of(lanes);
    };
    if (const int64_t rows = block_rows<T>(logits, first, end)) {
      T highest[kBlockRows];
      const Strided<const S, 2> classes{&logits[first][1], {1, logits.strides[1]}};
      highest_in_block(classes, rows, columns - 1, kBlockColumns, highest, [](auto...) FASTDET_LAMBDA {});
      for (int64_t row = 0; row < rows; row += kStep, first += kStep)
        add_tile(load(highest + row), load_as<T>(logits[first].data));
    } else if (logits.strides[1] == 1 && columns > kStep) {
      // A row at a time, which needs nothing combined across lanes.
      const auto screen_rows = [&](int64_t middle_vectors) FASTDET_LAMBDA {
        for (const S* row = logits[first].data; first < end; ++first, row += logits.strides[0]) {
          Lanes<T> highest = load_as<T>(row + columns - kStep);
          for (int64_t index = 0; index < middle_vectors; ++index)
            highest = at_least(highest, load_as<T>(row + 1 + index * kStep));
          list[count] = first;
          count += lanes_where(highest >= broadcast(widen_value<T>(row[0])) + least_lead) != 0;
        }
      };
      const int64_t middle_vectors = (columns - 2) / kStep;
      middle_vectors == 1 ? screen_rows(1) : middle_vectors == 2 ? screen_rows(2) : screen_rows(middle_vectors);
    }
    for (; first < end; first += kStep) {
      const TileRows<T, S> rows = consecutive_rows<T>(logits, first, end);
      add_tile(rows.highest(1, columns), rows.column(0));
    }
    return count;
  }

  // No less than the best class's score, which is 1 / (1 + odds), where the odds are the sum of exp(logit - its logit)
  // over the other columns. They come out at most 7% too low, so the bound is tight for confident scores too.
  FASTDET_INLINE static Lanes<T> best_score_bound(const Lanes<T>* logits, int64_t columns) {
    constexpr T kMostExponent = 64, kLowestFinite = sizeof(T) == 4 ? -__FLT_MAX__ : -__DBL_MAX__;
    const Lanes<T> best = at_least(highest_column(logits + 1, columns - 1), broadcast(kLowestFinite));
    Lanes<T> sum = rough_exp<T>(at_most(logits[0] - best, broadcast(kMostExponent)));
    for (int64_t column = 1; column < columns; ++column) sum += rough_exp<T>(logits[column] - best);
    return (1 + 4 * Format<T>::kEpsilon * (columns + 4)) / (1 + (sum - 1) * T(0.935));
  }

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
