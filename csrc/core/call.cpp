#include "core/call.h"

#include "core/backend.h"

namespace fastdet {
namespace {

// Calls `visit(axis, stride)` with the strides of a tensor without gaps, and returns the room that it takes. Channels
// first means that the last axis lies second in memory.
template <class Visit>
uint64_t for_each_dense_stride(Shape shape, bool channels_first, Visit visit) {
  uint64_t stride = 1;  // torch refuses a shape that overflows
  for (size_t position = shape.size(); position-- > 0;) {
    const size_t axis = !channels_first || position == 0 ? position : position == 1 ? shape.size() - 1 : position - 1;
    visit(axis, int64_t(stride));
    stride *= at_least<int64_t>(shape[axis], 1);
  }
  return stride;
}

bool is_channels_first(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  const Shape shape = tensor.sizes(), strides = tensor.strides();
  bool fits = true;
  for_each_dense_stride(shape, true, [&](size_t axis, int64_t stride) {
    fits &= axis == 0 || shape[axis] == 1 || strides[axis] == stride;  // a slice of the channels leaves gaps
  });
  return fits;
}

// The one stride that walks the axes from `begin` to `end` in order, if there is one.
std::optional<int64_t> common_stride(Shape shape, Shape strides, int begin, int end) {
  int64_t stride = 1, count = 1;
  for (int axis = end; axis-- > begin; count *= shape[axis]) {
    if (count == 1) stride = strides[axis];
    if (shape[axis] != 1 && strides[axis] != stride * count) return std::nullopt;
  }
  return stride;
}

}  // namespace

bool add_operator(const char* name, void (*boxed)(StableIValue*, uint64_t, uint64_t)) {
  static TorchLibraryHandle library = nullptr;  // it lives as long as the process
  if (!library) {
    TORCH_ERROR_CODE_CHECK(
        aoti_torch_library_init_impl(kBackend.library, kBackend.dispatch_key, __FILE__, __LINE__, &library));
  }
  TORCH_ERROR_CODE_CHECK(torch_library_impl(library, name, boxed, TORCH_ABI_VERSION));
  return true;
}

int32_t dtype_of(const Tensor& tensor) {
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype;
}

Call::Call(const Tensor& first) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(first.get(), &device_type_));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(first.get(), &device_index_));
}

Tensor Call::empty_gradient(const Tensor& input) const {
  return allocate(input.sizes(), dtype_of(input), is_channels_first(input));
}

Tensor Call::allocate(Shape shape, int32_t dtype, bool channels_first) const {
  std::vector<int64_t> strides(shape.size());
  const uint64_t room =
      for_each_dense_stride(shape, channels_first, [&](size_t axis, int64_t stride) { strides[axis] = stride; });
  AtenTensorHandle handle;
  const auto error =
      aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype, device_type_, device_index_, &handle);
  STD_TORCH_CHECK(!error, "out of memory for a tensor of ", room, " elements");
  return Tensor(handle);
}

Tensor Call::copy(const Tensor& tensor) const {
  Tensor result = allocate(tensor.sizes(), dtype_of(tensor), false);
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(result.get(), tensor.get(), false));
  return result;
}

const void* Call::contiguous_data(Tensor& tensor) const {
  const bool is_aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kBackend.alignment == 0;
  if (!is_aligned || !tensor.is_contiguous()) tensor = copy(tensor);
  return tensor.const_data_ptr();
}

void Call::find_strides(Tensor& tensor, int rank, int flattened, int64_t* strides) const {
  const Shape shape = tensor.sizes(), own = tensor.strides();
  const int surplus = int(shape.size()) - rank;
  const auto common = common_stride(shape, own, flattened, flattened + surplus + 1);
  if (!common && tensor.numel() > 0) return find_strides(tensor = copy(tensor), rank, flattened, strides);
  for (int axis = 0; axis < rank; ++axis) {
    strides[axis] = axis < flattened ? own[axis] : axis == flattened ? common.value_or(0) : own[axis + surplus];
  }
}

Tensor first_values(const Tensor& vector, int64_t count) {
  const int64_t stride = 1;
  AtenTensorHandle head;  // several times cheaper than narrow()
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(vector.get(), 1, &count, &stride, 0, &head));
  return Tensor(head);
}

}  // namespace fastdet
