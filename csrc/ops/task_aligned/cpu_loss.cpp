// task_aligned_loss and its gradient. One pass over the logits sums their cross-entropy as if there were no objects.
// Each image then decodes only the tiles of points that a truth may reach, is assigned, and scores its few positives.
// The backward pass works alike: it writes a block of rows as background, then its positives while it is in the cache.
//
// Blocks and images are each summed by one thread, and then in order, so the thread count changes no bit.
//
// Built with instruction scheduling.
#include "core/cpu/class_logits.h"
#include "ops/task_aligned/cpu.h"
#include "ops/task_aligned/regression.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kCyclesPerVector = 20;

struct ImageSums {
  double box, classification, distance, targets;
};

// A sum of softplus(x) = max(x, 0) + log(1 + exp(-|x|)), whose logarithms wait to be taken as one, of a product.
template <class T>
struct SoftplusSum {
  // Each factor is at most 2, so this many cannot overflow.
  static constexpr int kMostFactors = 96;

  Lanes<T> sum, excess;  // the product is 1 + excess, which keeps the digits of tiny terms

  FASTDET_INLINE SoftplusSum plus(Lanes<T> x) const {
    const Lanes<T> tail = exponential(at_most(x, -x));
    return {sum + at_least(x, Lanes<T>{}), excess + (tail + excess * tail)};
  }

  FASTDET_INLINE Lanes<T> total() const {
    const Lanes<T> product = 1 + excess;
    return sum + (logarithm(product) + (excess - (product - 1)) / product);
  }
};

// Each row's cross-entropy against targets of 0, for at most a block.
template <class T, class S>
void background_entropies(Strided<const S, 2> logits, int64_t count, int64_t classes, const T* weights, Lanes<T>* tile,
                          T* sums) {
  if (weights) {
    return sum_classes<T>(logits, count, classes, tile, sums,
                          [=](Lanes<T> values, int64_t, int64_t label)
                              FASTDET_LAMBDA { return logistic(values).softplus * weights[label]; });
  }
  using Sum = SoftplusSum<T>;
  Sum states[kBlockRows / kLanes<T>];
  fill<T>(sums, round_up(count, kLanes<T>), 0);
  for (int64_t first = 0; first < classes; first += Sum::kMostFactors) {
    fold_classes<T>(columns_after(logits, first), count, at_most<int64_t>(classes - first, Sum::kMostFactors), tile,
                    states, [](Sum sum, Lanes<T> values, int64_t, int64_t) FASTDET_LAMBDA { return sum.plus(values); });
    for (int64_t row = 0; row < count; row += kLanes<T>) {
      store(sums + row, load(sums + row) + states[row / kLanes<T>].total());
    }
  }
}

template <class T, class S>
double background_entropy(const AnchorFreeHead<T, S>& head) {
  const int64_t blocks = divide_up(head.point_count, kBlockRows);
  const int64_t tiles = divide_up(at_most(head.point_count, kBlockRows), kLanes<T>);
  const Buffer<double> block_sums(head.batch * blocks);
  parallel_for(head.batch * blocks, tiles * head.classes * kCyclesPerVector, [&](int64_t begin, int64_t end) {
    const Buffer<Lanes<T>> tile(head.classes);
    T sums[kBlockRows];
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first = block % blocks * kBlockRows, count = at_most(head.point_count - first, kBlockRows);
      background_entropies<T>(head.logits[block / blocks].from(first), count, head.classes, head.class_weights, tile,
                              sums);
      block_sums[block] = sum_in_double(sums, count);
    }
  });
  return sum_in_double<double>(block_sums, head.batch * blocks);
}

// A run of tiles goes one side at a time, so that channels-first outputs are read as no more streams than bins.
template <class T, class S>
void decode_boxes(const AnchorFreeHead<T, S>& head, int64_t image, const PointIndex<T>& index, Lanes<T>* outputs,
                  Aligner<T, S>& aligner) {
  constexpr int64_t kMostTiles = kBlockRows / kLanes<T>, kRowsAhead = 48;
  const Strided<const S, 2> distances = head.distances[image];
  const int64_t run = distances.strides[0] == 1 ? kMostTiles : 1, count = head.point_count;
  const int64_t step = distances.strides[run == 1 ? 0 : 1];  // from one cache line to the next
  const int bins = head.bins;
  Lanes<T> decoded[kMostTiles][4];
  for (int64_t begin = 0; begin < index.tile_count(); begin += run) {
    const int64_t end = at_most(begin + run, index.tile_count());
    for (int side = 0; side < 4; ++side) {
      for (int64_t tile = begin; tile < end; ++tile) {
        if (!aligner.needs(tile)) continue;
        const Strided<const S, 2> own = columns_after(distances, side * bins);
        read_tile<T>(own, tile * kLanes<T>, count, bins, outputs);
        const S* ahead = own[at_most(tile * kLanes<T> + kRowsAhead, count - 1)].data;
        for (int bin = 0; bin < bins; ++bin) __builtin_prefetch(ahead + bin * step);
        decoded[tile - begin][side] =
            decode_side<Lanes<T>>(bins, [=](int bin) FASTDET_LAMBDA { return outputs[bin]; }).distance;
      }
    }
    for (int64_t tile = begin; tile < end; ++tile) {
      if (!aligner.needs(tile)) continue;
      const BoxTile<T> points = index.points(tile);
      const Lanes<T> strides = load_first(head.strides.from(tile * kLanes<T>), count - tile * kLanes<T>);
      const auto edge = [&](int side) FASTDET_LAMBDA {
        return edge_at(side, side % 2 ? points.y1 : points.x1, decoded[tile - begin][side], strides);
      };
      aligner.predict(tile, {edge(0), edge(1), edge(2), edge(3)});
    }
  }
}

// Some positives of one image, a lane each. With fewer than there are lanes, the last repeats.
template <class T, class S>
struct PositiveTile {
  // `outputs` receives their raw distances, a vector for each column.
  PositiveTile(const AnchorFreeHead<T, S>& head, const Truths<T>& truths, int64_t image, const int64_t* matches,
               const T* all_targets, const int32_t* list, int64_t count, Lanes<T>* outputs)
      : output{outputs} {
    int64_t own_truths[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      points[lane] = list[at_most<int64_t>(lane, count - 1)];
      own_truths[lane] = matches[points[lane]];
      labels[lane] = truths.labels[image][own_truths[lane]];
      class_weights[lane] = head.class_weight(labels[lane]);
    }
    targets = gather_column<T>([&](int lane) FASTDET_LAMBDA { return all_targets + points[lane]; });
    logits = gather_column<T>([&](int lane) FASTDET_LAMBDA { return &head.logits[image][points[lane]][labels[lane]]; });
    strides = gather_column<T>([&](int lane) FASTDET_LAMBDA { return &head.strides[points[lane]]; });
    const TileRows<T, T> places = listed_rows<T>(head.points, points, kLanes<T>);
    x = places.column(0), y = places.column(1);
    boxes = listed_rows<T>(truths.boxes[image], own_truths, kLanes<T>).template tile<Box>();
    listed_rows<T>(head.distances[image], points, kLanes<T>).read(4 * head.bins, outputs);
  }

  FASTDET_INLINE Regression<Lanes<T>> regression(const AnchorFreeHead<T, S>& head) const {
    return {head, output, boxes, x, y, strides};
  }

  struct Output {
    const Lanes<T>* columns;
    FASTDET_INLINE Lanes<T> operator()(int column) const { return columns[column]; }
  } output;
  int64_t points[kLanes<T>], labels[kLanes<T>];
  T class_weights[kLanes<T>];
  Lanes<T> targets, logits, strides, x, y;
  BoxTile<T> boxes;
};

template <class T, class S>
ImageSums sum_image(const TaskAlignedLoss<T, S>& problem, int64_t image, Aligner<T, S>& aligner, Lanes<T>* outputs) {
  const AnchorFreeHead<T, S>& head = problem.head;
  int64_t* matches = problem.matches + image * head.point_count;
  T* targets = problem.targets + image * head.point_count;
  const int64_t count = aligner.assign(matches, targets);
  ImageSums sums{0, 0, 0, sum_in_double(targets, head.point_count)};
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    const PositiveTile<T, S> tile(head, problem.truths, image, matches, targets, aligner.positives() + first,
                                  count - first, outputs);
    const Regression<Lanes<T>> regression = tile.regression(head);
    const Lanes<T> box = tile.targets * regression.box_loss();
    const Lanes<T> distance = tile.targets * regression.distance_loss(tile.output);
    const Lanes<T> relief = load(tile.class_weights) * (tile.targets * tile.logits);
    for (int lane = 0; lane < at_most<int64_t>(count - first, kLanes<T>); ++lane) {
      sums.box += box[lane];
      sums.classification -= relief[lane];
      sums.distance += distance[lane];
    }
  }
  return sums;
}

template <class T, class S>
void solve(const TaskAlignedLoss<T, S>& problem) {
  const AnchorFreeHead<T, S>& head = problem.head;
  if (head.batch == 0 || head.point_count == 0) return problem.write_terms(0, 0, 0, 0);
  ImageSums total{0, background_entropy(head), 0, 0};
  const Alignment<T, S> alignment = problem.alignment();
  const PointIndex<T> index(head.points, head.point_count);
  const Buffer<ImageSums> sums(head.batch);
  const int64_t cycles = alignment_cycles(alignment) + index.tile_count() * 4 * head.bins * kCyclesPerVector;
  parallel_for(head.batch, cycles, [&](int64_t begin, int64_t end) {
    Aligner<T, S> aligner(alignment, index);
    const Buffer<Lanes<T>> outputs(4 * head.bins);
    for (int64_t image = begin; image < end; ++image) {
      aligner.begin(image);
      decode_boxes(head, image, index, outputs.data(), aligner);
      sums[image] = sum_image(problem, image, aligner, outputs.data());
    }
  });
  for (int64_t image = 0; image < head.batch; ++image) {
    total.box += sums[image].box;
    total.classification += sums[image].classification;
    total.distance += sums[image].distance;
    total.targets += sums[image].targets;
  }
  problem.write_terms(total.box, total.classification, total.distance, total.targets);
}

// For the rows from `begin` to `end` of one image, which are at most a block.
template <class T, class S>
void write_block(const TaskAlignedLossBackward<T, S>& problem, int64_t image, int64_t begin, int64_t end,
                 Lanes<T>* outputs) {
  const AnchorFreeHead<T, S>& head = problem.head;
  const Strided<S, 2> by_logits = problem.logits_gradient[image], by_distances = problem.distances_gradient[image];
  const T box_scale = *problem.box_gradient / *problem.normalizer;
  const T class_scale = *problem.classification_gradient / *problem.normalizer;
  const T distance_scale = *problem.distance_gradient / *problem.normalizer;
  write_class_slopes(head.logits[image].from(begin), end - begin, head.classes, class_scale, head.class_weights,
                     by_logits.from(begin), [](Lanes<T> logits) FASTDET_LAMBDA { return logistic(logits).sigmoid; });
  fill_zeros(by_distances.from(begin), end - begin, 4 * head.bins);

  int32_t positives[kBlockRows];
  int64_t count = 0;
  for (int64_t point = begin; point < end; ++point) {
    positives[count] = point;
    count += problem.is_positive(image, point);
  }
  const int64_t offset = image * head.point_count;
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    const PositiveTile<T, S> tile(head, problem.truths, image, problem.matches + offset, problem.targets + offset,
                                  positives + first, count - first, outputs);
    scatter_as<S>((logistic(tile.logits).sigmoid - tile.targets) * (class_scale * load(tile.class_weights)), kLanes<T>,
                  [&](int lane) FASTDET_LAMBDA { return &by_logits[tile.points[lane]][tile.labels[lane]]; });
    S* rows[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) rows[lane] = by_distances[tile.points[lane]].data;
    const auto write = [&](int column, Lanes<T> values) FASTDET_LAMBDA {
      const int64_t step = column * by_distances.strides[1];
      scatter_as<S>(values, kLanes<T>, [&](int lane) FASTDET_LAMBDA { return rows[lane] + step; });
    };
    tile.regression(head).gradient(tile.output, box_scale * tile.targets, distance_scale * tile.targets, write);
  }
}

template <class T, class S>
void solve(const TaskAlignedLossBackward<T, S>& problem) {
  const AnchorFreeHead<T, S>& head = problem.head;
  const int64_t rows = head.batch * head.point_count, columns = 4 * head.bins;
  runtime::prefer_huge_pages(problem.logits_gradient.data, rows * head.classes * sizeof(S));
  runtime::prefer_huge_pages(problem.distances_gradient.data, rows * columns * sizeof(S));
  const int64_t cycles = 2 + (head.classes * kCyclesPerVector + 4 * columns) / kLanes<T>;
  parallel_for_runs(head.batch, head.point_count, cycles, [&](int64_t image, int64_t begin, int64_t end) {
    const Buffer<Lanes<T>> outputs(columns);
    for (int64_t first = begin; first < end; first += kBlockRows) {
      write_block(problem, image, first, at_most(first + kBlockRows, end), outputs.data());
    }
  });
}

}  // namespace
}  // namespace fastdet::FASTDET_ISA

FASTDET_STORAGE_KERNELS(TaskAlignedLoss)
FASTDET_STORAGE_KERNELS(TaskAlignedLossBackward)
