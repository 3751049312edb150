// encode_boxes and decode_boxes: problem.h's formulas on whole tiles, in one pass that runs at memory speed.
#include "core/cpu/tiles.h"
#include "ops/coding/problem.h"

namespace fastdet::FASTDET_ISA {
namespace {

template <template <class> class From, template <class> class To, class T, class Formula>
void code(const Coding<T>& problem, Formula formula) {
  constexpr int kStep = kLanes<T>, kSpan = kAnyOrder<T>;
  const int64_t count = problem.prior_count;
  runtime::prefer_huge_pages(problem.output, problem.batch * count * sizeof(To<T>));
  parallel_for_runs(problem.batch, count, 40 / kStep, [&](int64_t image, int64_t begin, int64_t end) {
    const Strided<const T, 2> input = problem.input[image], priors = problem.priors;
    To<T>* output = reinterpret_cast<To<T>*>(problem.output) + image * count;
    const Variances<T> variances = problem.variances;
    int64_t row = begin;
    for (; has_contiguous_boxes(input) && has_contiguous_boxes(priors) && row + kStep <= end; row += kStep) {
      store_tile<kSpan>(output + row,
                        formula(load_tile<kSpan>(reinterpret_cast<const From<T>*>(input.data) + row),
                                load_tile<kSpan>(reinterpret_cast<const Centred<T>*>(priors.data) + row), variances));
    }
    for (; row < end; row += kStep) {
      To<T> last[kStep];
      store_tile(row + kStep <= end ? output + row : last,
                 formula(load_tile<From>(input, row, end), load_tile<Centred>(priors, row, end), variances));
      if (row + kStep > end) memcpy(output + row, last, (end - row) * sizeof *last);
    }
  });
}

template <class T>
void solve(const EncodeBoxes<T>& problem) {
  code<Box, Centred>(problem, [](const auto&... arguments) FASTDET_LAMBDA { return encode(arguments...); });
}

template <class T>
void solve(const DecodeBoxes<T>& problem) {
  code<Centred, Box>(problem, [](const auto&... arguments) FASTDET_LAMBDA { return decode(arguments...); });
}

}  // namespace

}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(EncodeBoxes)
FASTDET_COMPUTE_KERNELS(DecodeBoxes)
