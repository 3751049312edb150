#include "core/cuda/elementwise.cuh"
#include "ops/focal/dense.h"

FASTDET_ELEMENTWISE_KERNELS(SquareFocalLoss)
FASTDET_ELEMENTWISE_KERNELS(GeneralFocalLoss)
