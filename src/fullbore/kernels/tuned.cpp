// Which back end a device gets.

#include <ATen/Context.h>

#include "fullbore/kernels/cpu/back_end.h"
#include "fullbore/kernels/cuda/back_end.h"
#include "fullbore/kernels/cuda/library.h"

namespace fullbore::kernels {
namespace {

// torch calls AMD's GPUs cuda too, but its operators keep to other conventions there.
bool is_nvidias(at::Device device) { return device.is_cuda() && !at::Context::hasROCM(); }

const cuda::BackEnd& cuda_back_end(at::Device device) {
  static const cuda::BackEnd kLibraryAlone{cuda::library_kernels(), reference_optimizer_kernels()};
  const cuda::BackEnd* fused = cuda::fused_back_end(device);
  return fused != nullptr ? *fused : kLibraryAlone;
}

}  // namespace

const Kernels& tuned_kernels(at::Device device) {
  if (device.is_cpu()) return cpu::layer_kernels();
  return is_nvidias(device) ? cuda_back_end(device).layers : reference_kernels();
}

const OptimizerKernels& tuned_optimizer_kernels(at::Device device) {
  if (device.is_cpu()) return cpu::optimizer_kernels();
  return is_nvidias(device) ? cuda_back_end(device).optimizer : reference_optimizer_kernels();
}

}  // namespace fullbore::kernels
