#include "fullbore/kernels/cuda/back_end.h"

namespace fullbore::kernels::cuda {

const BackEnd* fused_back_end(at::Device /*device*/) {
  TORCH_WARN_ONCE(
      "Fullbore was built without its CUDA kernels, so slower ones stand in. Build again with a CUDA build "
      "of torch, and with an nvcc of the same major version on the PATH.");
  return nullptr;
}

}  // namespace fullbore::kernels::cuda
