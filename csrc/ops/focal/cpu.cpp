// focal_loss and its gradient, each in one pass over the logits with no target tensor.
//
// The forward pass gives each anchor a lane and adds up its classes in order, so neither the layout nor the width of a
// vector changes a bit. The backward pass has no sums. It runs through memory as if every target were 0, and then
// corrects the few anchors that are not background while they are still in the cache.
#include "core/cpu/tiles.h"
#include "ops/focal/problem.h"

namespace fastdet::FASTDET_ISA {
namespace {

// The anchors that are summed together. With channels first, each class is then a run of 4 kB.
constexpr int64_t kBlockRows = 1024;
constexpr int64_t kTilesAhead = 2;
constexpr int kCyclesPerVector = 24;

template <class T>
int64_t cycles_per_row(int64_t classes) {
  return 2 + divide_up(classes * kCyclesPerVector, kLanes<T>);
}

// Each row's loss, for `count` rows of at most a block, whether ignored or not.
template <bool IsSquare, class T, class S>
void row_losses(Strided<const S, 2> logits, const Integer<T>* wanted, int64_t count, int64_t classes,
                FocalSettings<T> settings, Lanes<T>* tile, T* losses) {
  const Lanes<T> positive_weight = broadcast(settings.positive_weight), weight = broadcast(settings.negative_weight);
  const auto loss = [&](Lanes<T> logit, Integers<T> own, int64_t column) FASTDET_LAMBDA {
    const auto is_positive = own == Integer<T>(column);
    return focal_term<IsSquare>(is_positive ? -logit : logit, settings.gamma).loss *
           (is_positive ? positive_weight : weight);
  };
  const int64_t in_columns = logits.strides[0] == 1 ? count - count % kLanes<T> : 0;
  fill<T>(losses, in_columns, 0);
  for (int64_t column = 0; column < classes && in_columns > 0; ++column) {
    const S* run = &logits[0][column];
    for (int64_t row = 0; row < in_columns; row += kLanes<T>) {
      __builtin_prefetch(run + (column + 1 < classes ? logits.strides[1] : 0) + row);
      store(losses + row, load(losses + row) + loss(load_as<T>(run + row), load(wanted + row), column));
    }
  }
  for (int64_t row = in_columns; row < count; row += kLanes<T>) {
    consecutive_rows<T>(logits, row, count).read(classes, tile);
    // Memory would otherwise idle during the arithmetic.
    const S* ahead = logits[at_most(row + kTilesAhead * kLanes<T>, count - 1)].data;
    const Integers<T> own = load(wanted + row);
    Lanes<T> sum = {};
    for (int64_t column = 0; column < classes; ++column) {
      __builtin_prefetch(ahead + column * kLanes<T>);
      sum += loss(tile[column], own, column);
    }
    store(losses + row, sum);
  }
}

// In an order that no vector width changes. The array is padded with zeros.
template <class T>
double sum_block(const T* losses, int64_t count) {
  constexpr int kChains = 16;
  double chains[kChains] = {}, sum = 0;
  for (int64_t first = 0; first < count; first += kChains) {
    for (int chain = 0; chain < kChains; ++chain) chains[chain] += losses[first + chain];
  }
  for (const double chain : chains) sum += chain;
  return sum;
}

template <class T, class S>
void solve(const FocalLoss<T, S>& problem) {
  const FocalInputs<T, S>& inputs = problem.inputs;
  const int64_t blocks = divide_up(inputs.rows, kBlockRows), classes = inputs.classes;
  const Buffer<double> block_sums(inputs.batch * blocks);
  const int64_t cycles = at_most(inputs.rows, kBlockRows) * cycles_per_row<T>(classes);
  parallel_for(inputs.batch * blocks, cycles, [&](int64_t begin, int64_t end) {
    const Buffer<Lanes<T>> tile(classes);
    Integer<T> wanted[kBlockRows];
    T losses[kBlockRows];
    for (int64_t block = begin; block < end; ++block) {
      const int64_t image = block / blocks, first = block % blocks * kBlockRows;
      const int64_t count = at_most(inputs.rows - first, kBlockRows), padded = round_up(count, 16);
      const Strided<const int64_t, 1> given = inputs.wanted[image].from(first);
      int64_t bad = 0;
      for (int64_t row = 0; row < count; ++row) {
        wanted[row] = Integer<T>(given[row]);
        bad |= is_bad_class(given[row], classes);
      }
      fill<Integer<T>>(wanted + count, padded - count, kIgnoredClass);
      const auto find = inputs.settings.gamma == 2 ? row_losses<true, T, S> : row_losses<false, T, S>;
      find(inputs.logits[image].from(first), wanted, count, classes, inputs.settings, tile, losses);
      for (int64_t row = 0; row < padded; ++row) losses[row] = wanted[row] == kIgnoredClass ? 0 : losses[row];
      block_sums[block] = bad ? __builtin_nan("") : sum_block(losses, count);
    }
  });
  for (int64_t image = 0; image < inputs.batch; ++image) {
    double sum = 0;
    for (int64_t block = 0; block < blocks; ++block) sum += block_sums[image * blocks + block];
    problem.sums[image] = T(sum);
  }
}

// The gradient of a run of logits whose targets are 0.
template <bool IsSquare, class T, class S>
void write_negatives(Strided<const S, 1> logits, int64_t count, T gamma, T scale, S* gradient) {
  const auto slope = [=](Lanes<T> logit) FASTDET_LAMBDA { return focal_term<IsSquare>(logit, gamma).slope * scale; };
  int64_t first = 0;
  if (logits.strides[0] == 1 && count >= kLanes<T>) {
    for (; first < count; first += kLanes<T>) {
      const int64_t start = at_most(first, count - kLanes<T>);  // the last vector overlaps the one before
      store_as(gradient + start, slope(load_as<T>(logits.data + start)));
    }
  }
  for (; first < count; first += kLanes<T>) {
    const auto address = [&](int lane) FASTDET_LAMBDA { return &logits[at_most(first + lane, count - 1)]; };
    scatter_as<S>(slope(gather_column<T>(address)), at_most<int64_t>(count - first, kLanes<T>),
                  [&](int lane) FASTDET_LAMBDA { return gradient + first + lane; });
  }
}

// For `count` rows of one image, of at most a block.
template <bool IsSquare, class T, class S>
void write_block(Strided<const S, 2> logits, Strided<const int64_t, 1> wanted, int64_t count, int64_t classes,
                 FocalSettings<T> settings, T upstream, Strided<S, 2> gradient) {
  const auto write_run = [&](Strided<const S, 1> run, int64_t length, S* output) {
    write_negatives<IsSquare>(run, length, settings.gamma, upstream * settings.negative_weight, output);
  };
  if (gradient.strides[1] != 1 || classes == 1) {
    for (int64_t column = 0; column < classes; ++column) {
      write_run({&logits[0][column], {logits.strides[0]}}, count, &gradient[0][column]);
    }
  } else if (logits.strides[0] == classes && logits.strides[1] == 1) {
    write_run(logits[0], count * classes, gradient.data);
  } else {
    for (int64_t row = 0; row < count; ++row) write_run(logits[row], classes, gradient[row].data);
  }

  int32_t positives[kBlockRows], columns[kBlockRows];
  int64_t positive_count = 0;
  for (int64_t row = 0; row < count; ++row) {
    const int64_t column = wanted[row];
    if (column == kBackgroundClass) continue;
    if (column >= 0 && column < classes) {
      positives[positive_count] = row;
      columns[positive_count++] = column;
      continue;
    }
    S filler[kLanes<T>];
    store_as(filler, broadcast(column == kIgnoredClass ? T(0) : T(__builtin_nan(""))));
    for (int64_t other = 0; other < classes; ++other) gradient[row][other] = filler[0];
  }
  for (int64_t first = 0; first < positive_count; first += kLanes<T>) {
    const auto in = [&](auto matrix, int lane) FASTDET_LAMBDA {
      const int64_t index = at_most(first + lane, positive_count - 1);
      return &matrix[positives[index]][columns[index]];
    };
    const Lanes<T> logit = gather_column<T>([&](int lane) FASTDET_LAMBDA { return in(logits, lane); });
    scatter_as<S>(focal_term<IsSquare>(-logit, settings.gamma).slope * -(upstream * settings.positive_weight),
                  kLanes<T>, [&](int lane) FASTDET_LAMBDA { return in(gradient, lane); });
  }
}

template <class T, class S>
void solve(const FocalLossBackward<T, S>& problem) {
  const FocalInputs<T, S>& inputs = problem.inputs;
  const auto write = inputs.settings.gamma == 2 ? write_block<true, T, S> : write_block<false, T, S>;
  runtime::prefer_huge_pages(problem.gradient.data, inputs.batch * inputs.rows * inputs.classes * sizeof(S));
  const auto write_rows = [&](int64_t image, int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kBlockRows) {
      write(inputs.logits[image].from(first), inputs.wanted[image].from(first), at_most(end - first, kBlockRows),
            inputs.classes, inputs.settings, problem.sum_gradients[image], problem.gradient[image].from(first));
    }
  };
  parallel_for_runs(inputs.batch, inputs.rows, cycles_per_row<T>(inputs.classes), write_rows);
}

}  // namespace
}  // namespace fastdet::FASTDET_ISA

FASTDET_STORAGE_KERNELS(FocalLoss)
FASTDET_STORAGE_KERNELS(FocalLossBackward)
