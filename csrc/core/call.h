// The tools of a binding: views of input tensors, new tensors, and registration, on LibTorch's stable ABI.
//
// A binding is a function with the arguments and results of its operator's schema. The schemas are in fastdet/ops,
// because they must exist when no native library does, and so are all checks of arguments. Tensors arrive with the
// right dtype, shape and device, but with any strides and alignment.
//
// All binding.cpp files are compiled as one, because torch's headers take longer than they do. Their names must differ.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <tuple>
#include <vector>

#include "core/problem.h"

namespace fastdet {

using torch::stable::Tensor;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

// Offers a binding to torch's dispatcher, as the operator of the same name.
#define FASTDET_OPERATOR(name) [[maybe_unused]] const bool name##_is_registered = add_operator(#name, TORCH_BOX(&name));
bool add_operator(const char* name, void (*boxed)(StableIValue*, uint64_t, uint64_t));

// uint8_t stands for torch.bool, whose bytes may hold any value.
template <class T>
int32_t dtype_of() {
  if constexpr (std::is_same_v<T, float>) return aoti_torch_dtype_float32();
  if constexpr (std::is_same_v<T, double>) return aoti_torch_dtype_float64();
  if constexpr (std::is_same_v<T, Half>) return aoti_torch_dtype_float16();
  if constexpr (std::is_same_v<T, BFloat16>) return aoti_torch_dtype_bfloat16();
  if constexpr (std::is_same_v<T, int64_t>) return aoti_torch_dtype_int64();
  if constexpr (std::is_same_v<T, int32_t>) return aoti_torch_dtype_int32();
  if constexpr (std::is_same_v<T, uint8_t>) return aoti_torch_dtype_bool();
}

int32_t dtype_of(const Tensor& tensor);

// Calls `function` with a value of the tensor's compute type.
template <class Function>
auto with_compute_type(const Tensor& tensor, Function function) {
  return dtype_of(tensor) == dtype_of<double>() ? function(double{}) : function(float{});
}

// Calls `function` with values of the compute type and of the storage type of a network output.
template <class Function>
auto with_storage_type(const Tensor& tensor, Function function) {
  if (dtype_of(tensor) == dtype_of<Half>()) return function(float{}, Half{});
  if (dtype_of(tensor) == dtype_of<BFloat16>()) return function(float{}, BFloat16{});
  return with_compute_type(tensor, [&](auto zero) { return function(zero, zero); });
}

// One operator call, on the device of its first tensor. Where memory runs out, the error says "out of memory".
class Call {
 public:
  explicit Call(const Tensor& first);

  // An input where it lies. If the tensor has another rank, the view's axis `flattened` stands for as many of its axes
  // as it takes, or none. Only if those have no common stride is `tensor` replaced with a copy.
  template <class S, int Rank>
  Strided<const S, Rank> view(Tensor& tensor, int flattened = 0) const {
    Strided<const S, Rank> result;
    find_strides(tensor, Rank, flattened, result.strides);
    result.data = static_cast<const S*>(tensor.const_data_ptr());
    return result;
  }

  // A small input as a plain array. `tensor` is replaced with a copy unless it is contiguous and aligned.
  template <class Element>
  const Element* contiguous(Tensor& tensor) const {
    return static_cast<const Element*>(contiguous_data(tensor));
  }

  template <class T>
  Truths<T> truths(Tensor& boxes, Tensor& labels) const {
    return {labels.size(0), labels.size(1), view<T, 3>(boxes), view<int64_t, 2>(labels)};
  }

  // A contiguous output.
  template <class T>
  Tensor empty(Shape shape) const {
    return allocate(shape, dtype_of<T>(), false);
  }

  // An output for the gradient of `input [batch, ..., channels]`. It is channels first if the input's images are.
  Tensor empty_gradient(const Tensor& input) const;

  // Such a gradient as [batch, rows, channels]. Each image is one block, and one of the last two strides is 1.
  template <class S>
  Strided<S, 3> write_gradient(Tensor& gradient) const {
    const auto [data, strides] = view<S, 3>(gradient, 1);
    return {const_cast<S*>(data), {strides[0], strides[1], strides[2]}};
  }

  template <class Problem>
  void run(const Problem& problem) const {
    fastdet::run(problem, device_index_);
  }

 private:
  Tensor allocate(Shape shape, int32_t dtype, bool channels_first) const;
  Tensor copy(const Tensor& tensor) const;
  const void* contiguous_data(Tensor& tensor) const;
  void find_strides(Tensor& tensor, int rank, int flattened, int64_t* strides) const;

  int32_t device_type_, device_index_;
};

// The memory of a contiguous output.
template <class Element>
Element* write(const Tensor& tensor) {
  return static_cast<Element*>(tensor.mutable_data_ptr());
}

// The first `count` values of a vector, without a copy.
Tensor first_values(const Tensor& vector, int64_t count);

}  // namespace fastdet
