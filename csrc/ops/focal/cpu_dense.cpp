// Built with instruction scheduling.
#include "core/cpu/elementwise.h"
#include "ops/focal/dense.h"

FASTDET_ELEMENTWISE_KERNELS(SquareFocalLoss)
FASTDET_ELEMENTWISE_KERNELS(GeneralFocalLoss)
