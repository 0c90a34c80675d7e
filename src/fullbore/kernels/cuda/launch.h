#pragma once

// What nvcc compiles. Both act on the calling thread's current GPU, and return CUDA's complaint, or null.
namespace fullbore::kernels::cuda {

// Whether the driver can load this build's kernels there.
const char* load_kernels();

// Queues a kernel of catalog.h on a cudaStream_t.
template <class Kernel>
const char* enqueue(const Kernel& kernel, void* stream);

}  // namespace fullbore::kernels::cuda
