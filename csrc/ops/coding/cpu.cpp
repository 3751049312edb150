// encode_boxes and decode_boxes: problem.h's formulas on whole tiles. From load to store they are one long chain of
// dependent steps, so each tile's first half is interleaved with the second half of the tile before it.
//
// Built with instruction scheduling.
#include "core/cpu/tiles.h"
#include "ops/coding/problem.h"

namespace fastdet::FASTDET_ISA {
namespace {

// The formulas treat x and y alike, so the two may share a vector. That takes half the shuffles of a transpose, and
// is its own reverse:
//
//   a  x y w h     first   x y x y  (of a and b)     third   w h w h  (of a and b)
//   b  x y w h     second  x y x y  (of c and d)     fourth  w h w h  (of c and d)
template <class V>
FASTDET_INLINE void swap_halves(V& a, V& b) {
  if constexpr (kLanes<ElementOf<V>> > 2) {
    const V even = weave<2, 0>(a, b);
    b = weave<2, 1>(a, b);
    a = even;
  }
}

// With `MixesAxes`, the rows must be contiguous and fill the tile.
template <bool MixesAxes, template <class> class Row, class T>
FASTDET_INLINE Row<Lanes<T>> read_rows(Strided<const T, 2> rows, int64_t first, int64_t end) {
  if constexpr (!MixesAxes) return load_tile<Row>(rows, first, end);
  const auto part = [&](int index) FASTDET_LAMBDA { return load(rows.data + 4 * first + index * kLanes<T>); };
  Lanes<T> a = part(0), b = part(1), c = part(2), d = part(3);
  swap_halves(a, b), swap_halves(c, d);
  return {a, c, b, d};
}

template <bool MixesAxes, template <class> class Row, class T>
FASTDET_INLINE void write_rows(T* output, int64_t first, int64_t end, const Row<Lanes<T>>& tile) {
  Row<T>* rows = reinterpret_cast<Row<T>*>(output) + first;
  if constexpr (MixesAxes) {
    auto [a, c, b, d] = tile;
    swap_halves(a, b), swap_halves(c, d);
    T* values = output + 4 * first;
    store(values, a), store(values + kLanes<T>, b), store(values + 2 * kLanes<T>, c), store(values + 3 * kLanes<T>, d);
  } else if (end - first >= kLanes<T>) {
    store_tile(rows, tile);
  } else {
    Row<T> last[kLanes<T>];
    store_tile(last, tile);
    memcpy(rows, last, (end - first) * sizeof *last);
  }
}

template <bool IsEncoding, bool MixesAxes, class T>
void code_rows(const Coding<T>& problem, int64_t image, int64_t begin, int64_t end) {
  constexpr int kStep = kLanes<T>;
  const Strided<const T, 2> input = problem.input[image], priors = problem.priors;
  const Variances<T> variances = problem.variances;
  T* output = problem.output + image * problem.prior_count * 4;
  const auto priors_at = [&](int64_t row) FASTDET_LAMBDA { return read_rows<MixesAxes, Centred>(priors, row, end); };
  const auto to_relative = [&](int64_t row) FASTDET_LAMBDA -> CentredTile<T> {
    if constexpr (IsEncoding)
      return relative_to_prior(read_rows<MixesAxes, Box>(input, row, end), priors_at(row), variances);
    const auto [x, y, w, h] = read_rows<MixesAxes, Centred>(input, row, end);
    return {x, y, decode_ratio(w, variances), decode_ratio(h, variances)};
  };
  const auto write_from = [&](const CentredTile<T>& relative, int64_t row) FASTDET_LAMBDA {
    if constexpr (IsEncoding) {
      const CentredTile<T> offsets{relative.x, relative.y, encode_ratio(relative.w, variances),
                                   encode_ratio(relative.h, variances)};
      write_rows<MixesAxes>(output, row, end, offsets);
    } else {
      write_rows<MixesAxes>(output, row, end, absolute_box(relative, priors_at(row), variances));
    }
  };
  if (begin == end) return;
  CentredTile<T> relative = to_relative(begin);
  for (; begin + kStep < end; begin += kStep) {
    const CentredTile<T> next = to_relative(begin + kStep);
    write_from(relative, begin);
    relative = next;
  }
  write_from(relative, begin);
}

template <bool IsEncoding, class T>
void code(const Coding<T>& problem) {
  const bool is_contiguous = has_contiguous_boxes(problem.input[0]) && has_contiguous_boxes(problem.priors);
  runtime::prefer_huge_pages(problem.output, problem.batch * problem.prior_count * sizeof(Box<T>));
  parallel_for_runs(problem.batch, problem.prior_count, 40 / kLanes<T>, [&](int64_t image, int64_t begin, int64_t end) {
    const int64_t rest = is_contiguous ? end - (end - begin) % kLanes<T> : begin;
    code_rows<IsEncoding, true>(problem, image, begin, rest);
    code_rows<IsEncoding, false>(problem, image, rest, end);
  });
}

template <class T>
void solve(const EncodeBoxes<T>& problem) {
  code<true>(problem);
}

template <class T>
void solve(const DecodeBoxes<T>& problem) {
  code<false>(problem);
}

}  // namespace

}  // namespace fastdet::FASTDET_ISA

FASTDET_COMPUTE_KERNELS(EncodeBoxes)
FASTDET_COMPUTE_KERNELS(DecodeBoxes)
