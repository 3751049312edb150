#include "core/backend.h"

#include "core/cuda/geometry.cuh"

constinit const fastdet::Backend fastdet::kBackend{"fastdet_emulated", "CPU", cuda::kVectorBytes};
