// The binding of a loss on the elementwise driver.
#pragma once

#include "core/call.h"
#include "core/elementwise.h"

namespace fastdet {

// A tensor without axes stands for `count` equal values.
inline Operand operand_of(const Call& call, Tensor& tensor, int64_t count) {
  const int32_t dtype = dtype_of(tensor);
  const Storage storage = dtype == dtype_of<Half>()       ? Storage::kHalf
                          : dtype == dtype_of<BFloat16>() ? Storage::kBFloat16
                                                          : Storage::kComputeType;
  const auto one_row = [&](int64_t step) { return Operand{tensor.const_data_ptr(), storage, 1, count, {0, 0, step}}; };
  const int64_t rank = tensor.dim();
  if (rank == 0) return one_row(0);
  if (count == 0 || tensor.is_contiguous()) return one_row(1);
  if (rank == 1) return one_row(tensor.stride(0));
  const auto [data, strides] = call.view<char, 3>(tensor, rank > 2);
  if ((strides[0] | strides[1] | strides[2]) == 0) return one_row(0);
  const int64_t columns = tensor.size(-1), images = rank > 2 ? tensor.size(0) : 1;
  return {data, storage, count / images / columns, columns, {strides[0], strides[1], strides[2]}};
}

template <class Formula>
Comparison<Formula> compare(const Call& call, const Formula& formula, Tensor& first, Tensor& second,
                            int64_t reduction) {
  const int64_t count = first.numel();
  return {formula, count / Formula::kWidth, operand_of(call, first, count), operand_of(call, second, count),
          Reduction(reduction)};
}

template <class Formula>
Tensor elementwise_loss(const Formula& formula, Tensor& first, Tensor& second, int64_t reduction) {
  using T = typename Formula::Scalar;
  const Call call(first);
  const Shape shape = first.sizes();
  const size_t rank = Reduction(reduction) == Reduction::kNone ? shape.size() - (Formula::kWidth > 1) : 0;
  Tensor result = call.empty<T>(shape.slice(0, rank));
  call.run(ElementwiseLoss<Formula>{compare(call, formula, first, second, reduction), write<T>(result)});
  return result;
}

// The second gradient is empty unless it is asked for.
template <class Formula>
std::tuple<Tensor, Tensor> elementwise_backward(const Formula& formula, Tensor& upstream, Tensor& first, Tensor& second,
                                                int64_t reduction, bool for_second) {
  const Call call(first);
  const auto comparison = compare(call, formula, first, second, reduction);
  const auto empty = [&](const Operand& operand, Shape shape) {
    return with_storage<typename Formula::Scalar>(operand.storage, [&]<class S>(S) { return call.empty<S>(shape); });
  };
  const int64_t nothing = 0;
  Tensor first_gradient = empty(comparison.first, first.sizes());
  Tensor second_gradient = empty(comparison.second, for_second ? second.sizes() : Shape(&nothing, 1));
  if (comparison.items > 0) {
    call.run(ElementwiseBackward<Formula>{comparison, operand_of(call, upstream, comparison.items),
                                          write<void>(first_gradient),
                                          for_second ? write<void>(second_gradient) : nullptr});
  }
  return {first_gradient, second_gradient};
}

}  // namespace fastdet
