// multibox_loss and its gradient. The forward pass reads the logits once, for every prior's loss as background, and
// keeps only each prior's role. The backward pass zeroes the gradient and computes the few rows that have a role.
//
// Each image is summed in order by one thread, and then the images are, so the thread count changes no bit.
#include "matching.h"
#include "mining.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int64_t kCyclesPerExponential = 10;

// The backward pass zeroes about this much at a time, so that the rows that it then fills in are still in the cache.
constexpr int64_t kZeroedBytes = 256 << 10;

struct ImageSums {
  double localization, confidence;
  int64_t positives;
};

template <class T, class S>
void background_losses(const SsdOutputs<T, S>& outputs, T* losses) {
  const int64_t columns = outputs.columns, cycles = divide_up(kCyclesPerExponential * (columns + 2), kLanes<T>);
  parallel_for(outputs.batch * outputs.prior_count, cycles, [&](int64_t begin, int64_t end) {
    const Buffer<Lanes<T>> tile(columns);
    for (int64_t first = begin; first < end; first += kLanes<T>) {
      consecutive_rows<T>(outputs.logits, columns, first, end).read(columns, tile);
      const Lanes<T> background = tile[0];
      const char* ahead = reinterpret_cast<const char*>(outputs.logits + at_most(first + 2 * kLanes<T>, end) * columns);
      store_first(losses + first,
                  exponentiate<T>(tile, columns, ahead, kLanes<T> * sizeof(S)).cross_entropy(background), end - first);
    }
  });
}

// One image's outputs and truths, for work on a tile of its priors. `priors` lists them, and `count` may exceed a tile.
template <class T, class S>
struct Image {
  Image(const SsdOutputs<T, S>& all, const Truths<T>& truths, const int32_t* all_roles, int64_t image)
      : outputs(all),
        first_row(image * all.prior_count),
        roles(all_roles + first_row),
        boxes(truths.boxes + image * truths.count),
        labels(truths.labels + image * truths.count) {}

  FASTDET_INLINE TileRows<T, S> logits(const int32_t* priors, int64_t count) const {
    return listed_rows<T>(outputs.logits + first_row * outputs.columns, outputs.columns, priors, count);
  }

  // The logit that should win. A bad label, which turns the result NaN anyway, must still stay in bounds.
  FASTDET_INLINE int64_t wanted_column(int32_t prior) const {
    if (roles[prior] < 0) return 0;
    return at_most(at_least<int64_t>(labels[roles[prior]], -1), outputs.columns - 2) + 1;
  }

  // For positives: the predicted offsets less the truths'.
  CentredTile<T> offset_errors(const int32_t* priors, int64_t count) const {
    int32_t truths[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) truths[lane] = roles[priors[at_most<int64_t>(lane, count - 1)]];
    const CentredTile<T> wanted =
        encode(listed_tile(boxes, truths, kLanes<T>), listed_tile(outputs.priors, priors, count), outputs.variances);
    const auto got = listed_rows<T>(outputs.offsets + 4 * first_row, 4, priors, count).template four_columns<Centred>();
    return {got.x - wanted.x, got.y - wanted.y, got.w - wanted.w, got.h - wanted.h};
  }

  const SsdOutputs<T, S>& outputs;
  int64_t first_row;
  const int32_t* roles;
  const Box<T>* boxes;
  const int64_t* labels;
};

// Lists the priors from `begin` to `end` whose role passes the test, and counts them.
template <class Test>
int64_t list_priors(const int32_t* roles, int64_t begin, int64_t end, int32_t* priors, Test test) {
  int64_t count = 0;
  for (int64_t first = begin; first < end; first += kLanes<int32_t>) {
    const LaneSet lanes = lanes_where(test(load_first(roles + first, end - first))) & first_lanes<int32_t>(end - first);
    store_packed(priors + count, lane_numbers<int32_t>() + int32_t(first), lanes);
    count += size_of(lanes);
  }
  return count;
}

template <class T, class S>
void add_positives(const Image<T, S>& image, const int32_t* priors, Lanes<T>* tile, ImageSums& sums) {
  for (int64_t first = 0; first < sums.positives; first += kLanes<T>) {
    const int count = at_most<int64_t>(sums.positives - first, kLanes<T>);
    image.logits(priors + first, count).read(image.outputs.columns, tile);
    Lanes<T> wanted = {};
    for (int lane = 0; lane < count; ++lane) wanted[lane] = tile[image.wanted_column(priors[first + lane])][lane];
    const Lanes<T> losses = exponentiate<T>(tile, image.outputs.columns).cross_entropy(wanted);
    const auto [x, y, w, h] = image.offset_errors(priors + first, count);
    const Lanes<T> errors = (smooth_l1(x) + smooth_l1(y)) + (smooth_l1(w) + smooth_l1(h));
    for (int lane = 0; lane < count; ++lane) sums.localization += errors[lane], sums.confidence += losses[lane];
  }
}

template <class T, class S>
void solve(const MultiboxLoss<T, S>& problem) {
  const SsdOutputs<T, S>& outputs = problem.outputs;
  const Truths<T>& truths = problem.matching.truths;
  const int64_t count = outputs.prior_count;
  const Buffer<T> losses(outputs.batch * count);
  background_losses<T, S>(outputs, losses);

  const PriorIndex<T> index(outputs.priors, count);
  const Buffer<ImageSums> sums(outputs.batch);
  parallel_for(outputs.batch, 2 * matching_cycles(problem.matching), [&](int64_t begin, int64_t end) {
    Matcher<T> matcher(problem.matching, index);
    Miner<T> miner(count, problem.ratio);
    const Buffer<int32_t> positives(count);
    const Buffer<Lanes<T>> tile(count > 0 ? outputs.columns : 0);
    for (int64_t image = begin; image < end; ++image) {
      const Integer<T>* matches = matcher.match(image);
      int32_t* roles = problem.roles + image * count;
      for (int64_t prior = 0, size = count; prior < size; ++prior) roles[prior] = matches[prior];
      ImageSums sum{0, 0, list_priors(roles, 0, count, positives, [](auto role) FASTDET_LAMBDA { return role >= 0; })};
      add_positives(Image<T, S>(outputs, truths, problem.roles, image), positives, tile, sum);

      const T* loss = losses + image * count;
      const auto is_positive = [=](int64_t first) FASTDET_LAMBDA {
        return load_first(matches + first, count - first) >= 0 &&
               lane_numbers<Integer<T>>() < Integer<T>(count - first);
      };
      miner.mine(loss, is_positive,
                 [&](int64_t prior) { roles[prior] = kMinedNegative, sum.confidence += loss[prior]; });
      sums[image] = sum;
    }
  });

  ImageSums total{};
  for (int64_t image = 0; image < outputs.batch; ++image) {
    total.localization += sums[image].localization, total.confidence += sums[image].confidence;
    total.positives += sums[image].positives;
  }
  bool has_bad_label = false;
  for (int64_t truth = 0; truth < truths.batch * truths.count; ++truth) {
    has_bad_label |= is_bad_label(truths.labels[truth], outputs.columns - 1);
  }
  const double normalizer = has_bad_label ? __builtin_nan("") : at_least<int64_t>(total.positives, 1);
  *problem.localization = total.localization / normalizer;
  *problem.confidence = total.confidence / normalizer;
  *problem.normalizer = normalizer;
}

template <class T, class S>
void write_logit_gradients(const Image<T, S>& image, const int32_t* priors, int64_t total, T scale, Lanes<T>* tile,
                           S* gradient) {
  const int64_t columns = image.outputs.columns;
  for (int64_t first = 0; first < total; first += kLanes<T>) {
    const int count = at_most<int64_t>(total - first, kLanes<T>);
    image.logits(priors + first, count).read(columns, tile);
    const Lanes<T> inverse_sum = 1 / exponentiate<T>(tile, columns).sum;
    S* rows[kLanes<T>];
    Integers<T> wanted = {};
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const int32_t prior = priors[first + at_most(lane, count - 1)];
      rows[lane] = gradient + (image.first_row + prior) * columns, wanted[lane] = image.wanted_column(prior);
    }
    for (int64_t column = 0; column < columns; ++column) {
      const Lanes<T> probability = tile[column] * inverse_sum;
      scatter_as<S>((wanted == Integer<T>(column) ? probability - 1 : probability) * scale, kLanes<T>,
                    [&](int lane) FASTDET_LAMBDA { return rows[lane] + column; });
    }
  }
}

template <class T, class S>
void write_offset_gradients(const Image<T, S>& image, const int32_t* priors, int64_t total, T scale, S* gradient) {
  for (int64_t first = 0; first < total; first += kLanes<T>) {
    const int count = at_most<int64_t>(total - first, kLanes<T>);
    const auto [x, y, w, h] = image.offset_errors(priors + first, count);
    const Lanes<T> errors[] = {x, y, w, h};
    for (int slot = 0; slot < 4; ++slot) {
      scatter_as<S>(smooth_l1_slope(errors[slot]) * scale, count, [&](int lane) FASTDET_LAMBDA {
        return gradient + 4 * (image.first_row + priors[first + lane]) + slot;
      });
    }
  }
}

template <class T, class S>
void solve(const MultiboxLossBackward<T, S>& problem) {
  const SsdOutputs<T, S>& outputs = problem.outputs;
  const int64_t rows = outputs.batch * outputs.prior_count, row_bytes = outputs.columns * sizeof(S);
  const int64_t step = at_least<int64_t>(kZeroedBytes / row_bytes, 1024);
  const T offset_scale = *problem.localization_gradient / *problem.normalizer;
  const T logit_scale = *problem.confidence_gradient / *problem.normalizer;
  const int32_t truth_count = problem.truths.count;
  const auto is_positive = [=](auto role) FASTDET_LAMBDA { return (role >= 0) & (role < truth_count); };
  const auto is_used = [=](auto role) FASTDET_LAMBDA { return is_positive(role) | (role == kMinedNegative); };
  runtime::prefer_huge_pages(problem.logits_gradient, rows * row_bytes);
  runtime::prefer_huge_pages(problem.offsets_gradient, rows * 4 * sizeof(S));
  parallel_for_runs(
      outputs.batch, outputs.prior_count, 2 + row_bytes / 16, [&](int64_t number, int64_t begin, int64_t end) {
        const Image<T, S> image(outputs, problem.truths, problem.roles, number);
        const Buffer<int32_t> priors(at_most(step, end - begin));
        const Buffer<Lanes<T>> tile(outputs.columns);
        for (int64_t first = begin; first < end; first += step) {
          const int64_t last = at_most(first + step, end), row = image.first_row + first;
          memset(static_cast<void*>(problem.logits_gradient + row * outputs.columns), 0, (last - first) * row_bytes);
          const int64_t used = list_priors(image.roles, first, last, priors, is_used);
          write_logit_gradients<T, S>(image, priors, used, logit_scale, tile, problem.logits_gradient);
          memset(static_cast<void*>(problem.offsets_gradient + row * 4), 0, (last - first) * 4 * sizeof(S));
          const int64_t positives = list_priors(image.roles, first, last, priors, is_positive);
          write_offset_gradients<T, S>(image, priors, positives, offset_scale, problem.offsets_gradient);
        }
      });
}

}  // namespace

FASTDET_STORAGE_KERNELS(MultiboxLoss)
FASTDET_STORAGE_KERNELS(MultiboxLossBackward)

}  // namespace fastdet::FASTDET_ISA
