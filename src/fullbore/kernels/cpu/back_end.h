#pragma once

#include "fullbore/kernels/kernels.h"
#include "fullbore/kernels/optimizer_kernels.h"

namespace fullbore::kernels::cpu {

const Kernels& layer_kernels();
const OptimizerKernels& optimizer_kernels();

}  // namespace fullbore::kernels::cpu
