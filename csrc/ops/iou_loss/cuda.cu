#include "core/cuda/elementwise.cuh"
#include "ops/iou_loss/problem.h"

FASTDET_ELEMENTWISE_KERNELS(GeneralizedIouLoss)
FASTDET_ELEMENTWISE_KERNELS(DistanceIouLoss)
FASTDET_ELEMENTWISE_KERNELS(CompleteIouLoss)
