// Checked views of tensors, and new tensors, on LibTorch's stable ABI.
//
// Users get their errors from the Python layer. The checks here only keep raw torch.ops calls inside their memory.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <array>

#include "problems.h"

namespace fastdet {

using torch::stable::Tensor;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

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

template <class T>
bool holds(const Tensor& tensor) {
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype == dtype_of<T>();
}

// Calls `function` with a value of the tensor's compute type.
template <class Function>
auto with_compute_type(const Tensor& tensor, Function function) {
  return holds<double>(tensor) ? function(double{}) : function(float{});
}

// Calls `function` with values of the compute type and of the storage type of a network output.
template <class Function>
auto with_storage_type(const Tensor& tensor, Function function) {
  if (holds<Half>(tensor)) return function(float{}, Half{});
  if (holds<BFloat16>(tensor)) return function(float{}, BFloat16{});
  return with_compute_type(tensor, [&](auto zero) { return function(zero, zero); });
}

// Kernels index along one image's rows, priors or truths with 32 bits, and need room to step past the end.
constexpr int64_t kMaxExtent = (int64_t(1) << 31) - (1 << 20);

inline int64_t extent(const Tensor& tensor, int64_t axis) {
  const Shape shape = tensor.sizes();
  const int64_t rank = shape.size();
  STD_TORCH_CHECK(axis >= -rank && axis < rank, "a tensor has too few dimensions");
  const int64_t size = shape[axis < 0 ? axis + rank : axis];
  STD_TORCH_CHECK(size <= kMaxExtent, "a dimension of ", size, " is above the limit of ", kMaxExtent);
  return size;
}

// The device of one operator call: inputs must be on it, and outputs are made on it.
class Place {
 public:
  Place(const Tensor& first, size_t alignment) : alignment_(alignment), device_(device_of(first)) {}

  template <class T, class Element = T>
  const Element* read(Tensor& tensor, Shape shape, const char* name) const {
    STD_TORCH_CHECK(holds<T>(tensor) && tensor.sizes().equals(shape) && device_of(tensor) == device_, name,
                    " has the wrong dtype, shape or device");
    if (!tensor.is_contiguous()) tensor = torch::stable::contiguous(tensor);
    if (reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % alignment_) tensor = torch::stable::clone(tensor);
    return static_cast<const Element*>(tensor.const_data_ptr());
  }

  template <class T>
  Tensor create(Shape shape) const {
    std::array<int64_t, 64> strides;
    STD_TORCH_CHECK(shape.size() <= strides.size(), "a tensor has too many dimensions");
    uint64_t stride = 1;  // torch refuses a shape that overflows
    for (size_t axis = shape.size(); axis-- > 0; stride *= at_least<int64_t>(shape[axis], 1)) strides[axis] = stride;
    AtenTensorHandle handle;
    const bool allocated = aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype_of<T>(),
                                                    device_[0], device_[1], &handle) == 0;
    STD_TORCH_CHECK(allocated, "out of memory for a tensor of ", stride, " elements");
    return Tensor(handle);
  }

 private:
  using Device = std::array<int32_t, 2>;

  static Device device_of(const Tensor& tensor) {
    Device device;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device[0]));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor.get(), &device[1]));
    return device;
  }

  size_t alignment_;
  Device device_;
};

template <class Element>
Element* write(const Tensor& tensor) {
  return static_cast<Element*>(tensor.mutable_data_ptr());
}

}  // namespace fastdet
