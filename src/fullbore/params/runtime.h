#pragma once

#include <chrono>
#include <filesystem>
#include <memory>

#include "fullbore/kernels/kernels.h"
#include "fullbore/kernels/optimizer_kernels.h"
#include "fullbore/memory/pool.h"
#include "fullbore/memory/tier.h"

namespace fullbore {

// Conditions for tests and benchmarks. None of them may change a result, except by rounding.
struct Stress {
  bool reference_kernels = false;         // The path of a device that has no tuned kernels.
  bool poison = false;                    // See Pool.
  std::chrono::microseconds max_delay{};  // See Stream.
  std::chrono::microseconds latency{};    // See Sender and Lane.
};

// What leaves the device between its uses.
struct Offload {
  bool gradients = false;
  bool optimizer = false;
  bool activations = false;
  bool deferred = false;
  std::filesystem::path folder;  // See Tier.

  bool any() const { return gradients || optimizer || activations || deferred; }
};

// What the parts of one engine compute with.
struct Runtime {
  Runtime(at::Device device, at::ScalarType dtype, const Stress& stress = {}, const Offload& offload = {})
      : device(device),
        dtype(dtype),
        kernels(stress.reference_kernels ? kernels::reference_kernels() : kernels::tuned_kernels(device)),
        optimizer_kernels(stress.reference_kernels ? kernels::reference_optimizer_kernels()
                                                   : kernels::tuned_optimizer_kernels(device)),
        pool(device, stress.poison),
        max_delay(stress.max_delay),
        latency(stress.latency),
        offload(offload),
        tier(offload.any() ? std::make_unique<Tier>(pool, offload.folder, max_delay) : nullptr) {}

  at::TensorOptions options(at::ScalarType type) const { return at::TensorOptions(device).dtype(type); }

  at::Device device;
  at::ScalarType dtype;  // Of weights and activations.
  const kernels::Kernels& kernels;
  const kernels::OptimizerKernels& optimizer_kernels;
  Pool pool;
  std::chrono::microseconds max_delay;
  std::chrono::microseconds latency;
  Offload offload;
  std::unique_ptr<Tier> tier;  // If anything is offloaded.
};

}  // namespace fullbore
