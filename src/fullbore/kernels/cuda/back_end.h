#pragma once

#include "fullbore/kernels/kernels.h"
#include "fullbore/kernels/optimizer_kernels.h"

namespace fullbore::kernels::cuda {

struct BackEnd {
  Kernels layers;
  OptimizerKernels optimizer;
};

// The kernels of our own, if this build has them for that GPU. Otherwise it warns, and returns null. The
// build takes it from with_nvcc.cpp or from without_nvcc.cpp.
const BackEnd* fused_back_end(at::Device device);

}  // namespace fullbore::kernels::cuda
