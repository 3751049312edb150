#include "ops/suppression/cuda.cuh"

namespace fastdet::cuda {
namespace {

template <class T>
struct UprightRule {
  static constexpr int kBlocks = kMinResidentBlocks;

  struct Candidate : NmsBox<T> {
    __device__ bool is_suppressed_by(const Box<T>& other, const int*) const {
      return NmsBox<T>::is_suppressed_by(other);
    }
  };

  __device__ Candidate candidate(const Box<T>& box, const int*, T iou_threshold) const {
    return {NmsBox<T>(box, {iou_threshold})};
  }
};

template <class T>
void solve(Device& device, const Nms<T>& problem) {
  suppress(device, problem, UprightRule<T>{});
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_COMPUTE_KERNELS(Nms)
