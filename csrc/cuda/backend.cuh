// The CUDA backend. Define `fastdet::cuda::Device` first: device.cuh does for a GPU, and the tests do for the host.
#pragma once

#include "coding.cuh"
#include "detection.cuh"
#include "iou.cuh"
#include "matching.cuh"
#include "mining.cuh"
#include "multibox.cuh"
#include "nms.cuh"
#include "operators.h"
#include "yolo.cuh"

namespace fastdet::cuda {

class Backend {
 public:
  static constexpr size_t kAlignment = kVectorBytes;

  explicit Backend(const Tensor& first) : device_(first) {}

  template <class Problem>
  void run(const Problem& problem) {
    solve(device_, problem);
  }

 private:
  Device device_;
};

}  // namespace fastdet::cuda
