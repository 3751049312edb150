// encode_boxes and decode_boxes: box_math.h's formulas on whole tiles, in one pass that runs at memory speed.
#include "tiles.h"

namespace fastdet::FASTDET_ISA {
namespace {

template <class T, class From, class To, class Formula>
void code(int64_t batch, int64_t count, const From* inputs, const Centred<T>* priors, To* outputs, Formula formula) {
  constexpr int kStep = kLanes<T>, kSpan = kAnyOrder<T>;
  runtime::prefer_huge_pages(outputs, batch * count * sizeof(To));
  parallel_for_runs(batch, count, 40 / kStep, [&](int64_t image, int64_t begin, int64_t end) {
    const From* from = inputs + image * count;
    To* to = outputs + image * count;
    const Centred<T>* centres = priors;
    const Formula apply = formula;
    int64_t row = begin;
    for (; row + kStep <= end; row += kStep) {
      store_tile<kSpan>(to + row, apply(load_tile<kSpan>(from + row), load_tile<kSpan>(centres + row)));
    }
    if (const int64_t rest = end - row) {
      To last[kStep];
      store_tile<kSpan>(last, apply(load_tile<kSpan>(from + row, rest), load_tile<kSpan>(centres + row, rest)));
      memcpy(to + row, last, rest * sizeof(To));
    }
  });
}

template <class T>
void solve(const EncodeBoxes<T>& problem) {
  code(problem.batch, problem.prior_count, problem.boxes, problem.priors, problem.offsets,
       [variances = problem.variances](const BoxTile<T>& boxes, const CentredTile<T>& priors)
           FASTDET_LAMBDA { return encode(boxes, priors, variances); });
}

template <class T>
void solve(const DecodeBoxes<T>& problem) {
  code(problem.batch, problem.prior_count, problem.offsets, problem.priors, problem.boxes,
       [variances = problem.variances](const CentredTile<T>& offsets, const CentredTile<T>& priors)
           FASTDET_LAMBDA { return decode(offsets, priors, variances); });
}

}  // namespace

FASTDET_COMPUTE_KERNELS(EncodeBoxes)
FASTDET_COMPUTE_KERNELS(DecodeBoxes)

}  // namespace fastdet::FASTDET_ISA
