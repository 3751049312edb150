#include "core/call.h"
#include "ops/coding/problem.h"

namespace fastdet {
namespace {

template <template <class> class Problem>
Tensor code_boxes(Tensor& input, Tensor& priors, double centre_variance, double size_variance) {
  return with_compute_type(input, [&]<class T>(T) {
    const Call call(input);
    Tensor output = call.empty<T>(input.sizes());
    if (const int64_t boxes = output.numel() / 4, count = priors.size(0); boxes > 0) {
      call.run(Problem<T>{{boxes / count,
                           count,
                           call.view<T, 3>(input),
                           call.view<T, 2>(priors),
                           {T(centre_variance), T(size_variance)},
                           write<T>(output)}});
    }
    return output;
  });
}

Tensor encode_boxes(Tensor boxes, Tensor priors, double centre_variance, double size_variance) {
  return code_boxes<EncodeBoxes>(boxes, priors, centre_variance, size_variance);
}

Tensor decode_boxes(Tensor offsets, Tensor priors, double centre_variance, double size_variance) {
  return code_boxes<DecodeBoxes>(offsets, priors, centre_variance, size_variance);
}

FASTDET_OPERATOR(encode_boxes)
FASTDET_OPERATOR(decode_boxes)

}  // namespace
}  // namespace fastdet
