#include "core/cpu/elementwise.h"
//
// Built with instruction scheduling.
#include "ops/focal/dense.h"

FASTDET_ELEMENTWISE_KERNELS(SquareFocalLoss)
FASTDET_ELEMENTWISE_KERNELS(GeneralFocalLoss)
