// focal_loss and its gradient, each in one pass over the logits with no target tensor.
//
// The forward pass gives each anchor a lane and adds up its classes in order, so neither the layout nor the width of a
// vector changes a bit. The backward pass has no sums. It runs through memory as if every target were 0, and then
// corrects the few anchors that are not background while they are still in the cache.
//
// Built with instruction scheduling.
#include "core/cpu/class_logits.h"
#include "ops/focal/problem.h"

namespace fastdet::FASTDET_ISA {
namespace {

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
  sum_classes<T>(logits, count, classes, tile, losses, [&](Lanes<T> logit, int64_t row, int64_t column) FASTDET_LAMBDA {
    const auto is_positive = load(wanted + row) == Integer<T>(column);
    return focal_term<IsSquare>(is_positive ? -logit : logit, settings.gamma).loss *
           (is_positive ? positive_weight : weight);
  });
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
      for (int64_t row = 0; row < count; ++row) losses[row] = wanted[row] == kIgnoredClass ? 0 : losses[row];
      block_sums[block] = bad ? __builtin_nan("") : sum_in_double(losses, count);
    }
  });
  for (int64_t image = 0; image < inputs.batch; ++image) {
    double sum = 0;
    for (int64_t block = 0; block < blocks; ++block) sum += block_sums[image * blocks + block];
    problem.sums[image] = T(sum);
  }
}

// For `count` rows of one image, of at most a block.
template <bool IsSquare, class T, class S>
void write_block(Strided<const S, 2> logits, Strided<const int64_t, 1> wanted, int64_t count, int64_t classes,
                 FocalSettings<T> settings, T upstream, Strided<S, 2> gradient) {
  write_class_slopes<T>(logits, count, classes, upstream * settings.negative_weight, nullptr, gradient,
                        [gamma = settings.gamma](Lanes<T> logit)
                            FASTDET_LAMBDA { return focal_term<IsSquare>(logit, gamma).slope; });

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
