#include "fullbore/kernels/optimizer_kernels.h"

namespace fullbore::kernels {

const OptimizerKernels& tuned_optimizer_kernels(at::Device /*device*/) {
  return reference_optimizer_kernels();
}

}  // namespace fullbore::kernels
