// multibox_loss and its gradient. The forward pass reads the logits once, for a rough loss of each prior as background
// that needs no exponential. Its error is bounded, so only the priors near or above the mining cut need an exact one.
// Only each prior's role is kept. The backward pass zeroes the gradient and computes the few rows that have a role.
//
// Each image is summed in order by one thread, and then the images are, so the thread count changes no bit.
#include "ops/matching/cpu.h"

#include "core/cpu/softmax.h"
#include "ops/mining/cpu.h"
#include "ops/multibox/problem.h"

namespace fastdet::FASTDET_ISA {
namespace {

// A rough loss is off by less than this share of itself, and by less than this outright, besides rounding.
constexpr double kRoughness = 0.07;

constexpr int64_t kTilesAhead = 4;
// The backward pass zeroes about this much at a time, so that the rows that it then fills in are still in the cache.
constexpr int64_t kZeroedBytes = 256 << 10;

struct ImageSums {
  double localization, confidence;
  int64_t positives;
};

template <class T, class S>
void rough_background_losses(const SsdOutputs<T, S>& outputs, T* all_losses) {
  const int64_t cycles = divide_up(5 * (outputs.columns + 4), kLanes<T>);
  parallel_for_runs(outputs.batch, outputs.prior_count, cycles, [&](int64_t image, int64_t begin, int64_t end) {
    const Strided<const S, 2> logits = outputs.logits[image];
    T* losses = all_losses + image * outputs.prior_count;
    // A tile's logits take about as many vectors as it has columns, which lie this far apart.
    const int64_t columns = outputs.columns, vector_stride = logits.strides[1] == 1 ? kLanes<T> : logits.strides[1];
    const Buffer<Lanes<T>> buffer(columns);
    Lanes<T>* tile = buffer;
    for (int64_t first = begin; first < end; first += kLanes<T>) {
      read_tile<T>(logits, first, end, columns, tile);
      // Memory would otherwise idle during the arithmetic.
      const S* ahead = logits[at_most(first + kTilesAhead * kLanes<T>, end)].data;
      Softmax<T> softmax{highest_column(tile, columns), {}};
      Lanes<T> nan_or_negative = {};
      for (int64_t column = 0; column < columns; ++column) {
        __builtin_prefetch(ahead + column * vector_stride);
        const Lanes<T> shifted = tile[column] - softmax.highest;
        softmax.sum += rough_exp<T>(shifted);
        nan_or_negative += shifted;
      }
      store_first(losses + first, nan_or_negative <= 0 ? softmax.cross_entropy(tile[0]) : nan_or_negative, end - first);
    }
  });
}

// No prior whose rough loss is below the result can have a higher exact loss than one whose rough loss is `cut`.
template <class T>
T safely_below(T cut, int64_t columns) {
  constexpr T kEpsilon = Format<T>::kEpsilon;
  return cut * (1 - 8 * kEpsilon) - (T(kRoughness) * at_most(cut, T(1)) + 4 * kEpsilon * columns);
}

// One image's outputs and truths, for work on a tile of its priors. `priors` lists them, and `count` may exceed a tile.
template <class T, class S>
struct Image {
  Image(const SsdOutputs<T, S>& all, const Truths<T>& truths, const int32_t* all_roles, int64_t image)
      : outputs(all),
        number(image),
        roles(all_roles + image * all.prior_count),
        boxes(truths.boxes[image]),
        labels(truths.labels[image]) {}

  template <class Index>
  FASTDET_INLINE TileRows<T, S> logits(const Index* priors, int64_t count) const {
    return listed_rows<T>(outputs.logits[number], priors, count);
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
        encode(listed_rows<T>(boxes, truths, kLanes<T>).template tile<Box>(),
               listed_rows<T>(outputs.priors, priors, count).template tile<Centred>(), outputs.variances);
    const auto got = listed_rows<T>(outputs.offsets[number], priors, count).template tile<Centred>();
    return {got.x - wanted.x, got.y - wanted.y, got.w - wanted.w, got.h - wanted.h};
  }

  const SsdOutputs<T, S>& outputs;
  int64_t number;
  const int32_t* roles;
  Strided<const T, 2> boxes;
  Strided<const int64_t, 1> labels;
};

// Lists the priors from `begin` to `end` whose role passes the test, and counts them.
template <class Test>
int64_t list_priors(const int32_t* roles, int64_t begin, int64_t end, int32_t* priors, Test test) {
  int64_t count = 0;
  for (int64_t first = begin; first < end; first += kLanes<int32_t>) {
    const LaneSet lanes = lanes_where(test(load_first(roles + first, end - first))) & first_lanes<int32_t>(end - first);
    store_packed(priors + count, counting_from<int32_t>(first), lanes);
    count += size_of(lanes);
  }
  return count;
}

// One thread's working memory for the forward pass.
template <class T, class S>
class ImageLoss {
 public:
  ImageLoss(const MultiboxLoss<T, S>& problem, const AnchorIndex<T>& index)
      : problem_(problem),
        count_(problem.outputs.prior_count),
        columns_(problem.outputs.columns),
        matcher_(problem.matching, index),
        miner_(count_),
        positives_(count_),
        shortlist_(count_),
        picked_(count_),
        tile_(count_ > 0 ? columns_ : 0) {}

  // Writes the image's roles, and overwrites its rough losses.
  ImageSums sum(int64_t number, T* rough_losses) {
    const Image<T, S> image(problem_.outputs, problem_.matching.truths, problem_.roles, number);
    const int64_t count = count_;
    const Integer<T>* matches = matcher_.match(number);
    int32_t* roles = problem_.roles + number * count;
    for (int64_t prior = 0; prior < count; ++prior) roles[prior] = matches[prior];
    ImageSums sums{0, 0, list_priors(roles, 0, count, positives_, [](auto role) FASTDET_LAMBDA { return role >= 0; })};
    add_positives(image, sums);
    if (const int64_t quota = negative_quota(sums.positives, count, problem_.ratio)) {
      miner_.set_losses({rough_losses, {1}}, count,
                        [=](int64_t first) FASTDET_LAMBDA { return load(matches + first) >= 0; });
      sums.confidence += mine(image, quota, rough_losses, roles);
    }
    return sums;
  }

 private:
  void add_positives(const Image<T, S>& image, ImageSums& sums) {
    for (int64_t first = 0; first < sums.positives; first += kLanes<T>) {
      const int32_t* priors = positives_ + first;
      const int count = at_most<int64_t>(sums.positives - first, kLanes<T>);
      image.logits(priors, count).read(columns_, tile_);
      T wanted[kLanes<T>] = {};
      for (int lane = 0; lane < count; ++lane) wanted[lane] = tile_[image.wanted_column(priors[lane])][lane];
      const Lanes<T> losses = exponentiate<T>(tile_, columns_).cross_entropy(load(wanted));
      const auto [x, y, w, h] = image.offset_errors(priors, count);
      const Lanes<T> errors = (smooth_l1(x) + smooth_l1(y)) + (smooth_l1(w) + smooth_l1(h));
      for (int lane = 0; lane < count; ++lane) {
        sums.localization += errors[lane];
        sums.confidence += losses[lane];
      }
    }
  }

  // With the rough losses in the miner: marks the mined negatives, and sums their exact losses. `losses` is scratch.
  double mine(const Image<T, S>& image, int64_t quota, T* losses, int32_t* roles) {
    const T floor = safely_below(from_order_key<T>(miner_.cut(quota).key), columns_);
    const int64_t listed = miner_.pick({order_key(floor) - 1, 0}, shortlist_);
    for (int64_t first = 0; first < listed; first += kLanes<T>) {
      image.logits(shortlist_ + first, listed - first).read(columns_, tile_);
      const Lanes<T> background = tile_[0];
      store_first(losses + first, exponentiate<T>(tile_, columns_).cross_entropy(background), listed - first);
    }
    miner_.set_losses({losses, {1}}, listed, [](int64_t) FASTDET_LAMBDA { return Integers<T>{}; });
    miner_.pick(miner_.cut(quota), picked_);
    double sum = 0;
    for (int64_t index = 0; index < quota; ++index) {
      roles[shortlist_[picked_[index]]] = kMinedNegative;
      sum += losses[picked_[index]];
    }
    return sum;
  }

  const MultiboxLoss<T, S>& problem_;
  const int64_t count_, columns_;
  Matcher<T> matcher_;
  Miner<T> miner_;
  Buffer<int32_t> positives_;
  Buffer<Integer<T>> shortlist_, picked_;
  Buffer<Lanes<T>> tile_;
};

template <class T, class S>
void solve(const MultiboxLoss<T, S>& problem) {
  const SsdOutputs<T, S>& outputs = problem.outputs;
  const Truths<T>& truths = problem.matching.truths;
  const Buffer<T> losses(outputs.batch * outputs.prior_count);
  rough_background_losses<T, S>(outputs, losses);
  const AnchorIndex<T> index(outputs.priors, outputs.prior_count, BoxFormat::kCentred);
  const Buffer<ImageSums> sums(outputs.batch);
  parallel_for(outputs.batch, 2 * matching_cycles(problem.matching), [&](int64_t begin, int64_t end) {
    ImageLoss<T, S> loss(problem, index);
    for (int64_t image = begin; image < end; ++image) {
      sums[image] = loss.sum(image, losses + image * outputs.prior_count);
    }
  });

  ImageSums total{};
  for (int64_t image = 0; image < outputs.batch; ++image) {
    total.localization += sums[image].localization;
    total.confidence += sums[image].confidence;
    total.positives += sums[image].positives;
  }
  bool has_bad_label = false;
  for (int64_t image = 0; image < truths.batch; ++image) {
    for (int64_t truth = 0; truth < truths.count; ++truth) {
      has_bad_label |= is_bad_label(truths.labels[image][truth], outputs.columns - 1);
    }
  }
  const double normalizer = has_bad_label ? __builtin_nan("") : at_least<int64_t>(total.positives, 1);
  *problem.localization = total.localization / normalizer;
  *problem.confidence = total.confidence / normalizer;
  *problem.normalizer = normalizer;
}

template <class T, class S>
void write_logit_gradients(const Image<T, S>& image, const int32_t* priors, int64_t total, T scale, Lanes<T>* tile,
                           Strided<S, 2> gradient) {
  const int64_t columns = image.outputs.columns;
  for (int64_t first = 0; first < total; first += kLanes<T>) {
    const int count = at_most<int64_t>(total - first, kLanes<T>);
    image.logits(priors + first, count).read(columns, tile);
    const Lanes<T> inverse_sum = 1 / exponentiate<T>(tile, columns).sum;
    S* rows[kLanes<T>];
    Integers<T> wanted = {};
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const int32_t prior = priors[first + at_most(lane, count - 1)];
      rows[lane] = gradient[prior].data;
      wanted[lane] = image.wanted_column(prior);
    }
    for (int64_t column = 0; column < columns; ++column) {
      const Lanes<T> probability = tile[column] * inverse_sum;
      scatter_as<S>((wanted == Integer<T>(column) ? probability - 1 : probability) * scale, kLanes<T>,
                    [&](int lane) FASTDET_LAMBDA { return rows[lane] + column * gradient.strides[1]; });
    }
  }
}

template <class T, class S>
void write_offset_gradients(const Image<T, S>& image, const int32_t* priors, int64_t total, T scale,
                            Strided<S, 2> gradient) {
  for (int64_t first = 0; first < total; first += kLanes<T>) {
    const int count = at_most<int64_t>(total - first, kLanes<T>);
    const auto [x, y, w, h] = image.offset_errors(priors + first, count);
    const Lanes<T> errors[] = {x, y, w, h};
    for (int slot = 0; slot < 4; ++slot) {
      scatter_as<S>(smooth_l1_slope(errors[slot]) * scale, count,
                    [&](int lane) FASTDET_LAMBDA { return &gradient[priors[first + lane]][slot]; });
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
  runtime::prefer_huge_pages(problem.logits_gradient.data, rows * row_bytes);
  runtime::prefer_huge_pages(problem.offsets_gradient.data, rows * 4 * sizeof(S));
  parallel_for_runs(
      outputs.batch, outputs.prior_count, 2 + row_bytes / 16, [&](int64_t number, int64_t begin, int64_t end) {
        const Image<T, S> image(outputs, problem.truths, problem.roles, number);
        const Buffer<int32_t> priors(at_most(step, end - begin));
        const Buffer<Lanes<T>> tile(outputs.columns);
        for (int64_t first = begin; first < end; first += step) {
          const int64_t last = at_most(first + step, end);
          fill_zeros(problem.logits_gradient[number].from(first), last - first, outputs.columns);
          const int64_t used = list_priors(image.roles, first, last, priors, is_used);
          write_logit_gradients<T, S>(image, priors, used, logit_scale, tile, problem.logits_gradient[number]);
          fill_zeros(problem.offsets_gradient[number].from(first), last - first, 4);
          const int64_t positives = list_priors(image.roles, first, last, priors, is_positive);
          write_offset_gradients<T, S>(image, priors, positives, offset_scale, problem.offsets_gradient[number]);
        }
      });
}

}  // namespace

}  // namespace fastdet::FASTDET_ISA

FASTDET_STORAGE_KERNELS(MultiboxLoss)
FASTDET_STORAGE_KERNELS(MultiboxLossBackward)
