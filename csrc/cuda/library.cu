#include "device.cuh"
// The backend comes second: it uses the device.
#include "backend.cuh"

STABLE_TORCH_LIBRARY_IMPL(fastdet_native, CUDA, library) {
  fastdet::Operators<fastdet::cuda::Backend>::register_with(library);
}
