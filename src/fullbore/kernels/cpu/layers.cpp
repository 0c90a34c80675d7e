#include "fullbore/kernels/kernels.h"

namespace fullbore::kernels {

const Kernels& tuned_kernels(at::Device /*device*/) { return reference_kernels(); }

}  // namespace fullbore::kernels
