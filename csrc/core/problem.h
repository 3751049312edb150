// What lies between an operator's binding and its kernels. The binding fills a struct of sizes, views and pointers,
// called a problem, and each backend has one `run` for it. So kernels know nothing of torch.
//
// Python has checked every shape, dtype and setting: sizes are at most 2^31 - 2^20, so that kernels can count rows in
// 32 bits and step past the end. The values in the arrays are never to be trusted. Plain pointers are to contiguous
// arrays, and outputs arrive uninitialised. Any size may be 0, except that `run` is not called for an empty output.
//
// T, the compute type, is float or double. S, the storage type of large network outputs, is T, or with float also Half
// or BFloat16.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include "core/strided.h"

namespace fastdet {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

// `device` numbers the GPU. Hidden, so that a missing kernel is an error when linking and not when loading.
template <class Problem>
__attribute__((visibility("hidden"))) void run(const Problem& problem, int device = 0);

// A kernel file ends with these, outside any namespace. They offer its `solve` overloads as `run`, for a Problem<T> or
// a Problem<T, S>. FASTDET_KERNEL, for one type, comes from the backend's kernel header.
#define FASTDET_COMPUTE_KERNELS(Problem) FASTDET_KERNEL(Problem<float>) FASTDET_KERNEL(Problem<double>)
#define FASTDET_STORAGE_KERNELS(Problem)  \
  FASTDET_KERNEL(Problem<float, float>)   \
  FASTDET_KERNEL(Problem<double, double>) \
  FASTDET_KERNEL(Problem<float, Half>)    \
  FASTDET_KERNEL(Problem<float, BFloat16>)

// Padded ground truth.
template <class T>
struct Truths {
  int64_t batch, count;
  Strided<const T, 3> boxes;         // [batch, count, 4]
  Strided<const int64_t, 2> labels;  // [batch, count]
};

}  // namespace fastdet
