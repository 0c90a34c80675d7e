#pragma once

#include <chrono>

#include "fullbore/kernels/kernels.h"
#include "fullbore/kernels/optimizer_kernels.h"
#include "fullbore/memory/pool.h"

namespace fullbore {

// Conditions for tests and benchmarks. None of them may change a result, except by rounding.
struct Stress {
  bool reference_kernels = false;         // The path of a device that has no tuned kernels.
  bool poison = false;                    // See Pool.
  std::chrono::microseconds max_delay{};  // See Stream.
  std::chrono::microseconds latency{};    // See Sender.
};

// What the parts of one engine compute with.
struct Runtime {
  Runtime(at::Device device, at::ScalarType dtype, const Stress& stress = {})
      : device(device),
        dtype(dtype),
        kernels(stress.reference_kernels ? kernels::reference_kernels() : kernels::tuned_kernels(device)),
        optimizer_kernels(stress.reference_kernels ? kernels::reference_optimizer_kernels()
                                                   : kernels::tuned_optimizer_kernels(device)),
        pool(device, stress.poison),
        max_delay(stress.max_delay),
        latency(stress.latency) {}

  at::TensorOptions options(at::ScalarType type) const { return at::TensorOptions(device).dtype(type); }

  at::Device device;
  at::ScalarType dtype;  // Of weights and activations.
  const kernels::Kernels& kernels;
  const kernels::OptimizerKernels& optimizer_kernels;
  Pool pool;
  std::chrono::microseconds max_delay;
  std::chrono::microseconds latency;
};

}  // namespace fullbore
