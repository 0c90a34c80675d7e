#pragma once

#include <c10/core/Device.h>

#include <cstdlib>

namespace fullbore::testing {

// The device under test. `make gpu-check` sets it to cuda.
inline c10::Device device() {
  const char* name = std::getenv("FULLBORE_TEST_DEVICE");  // NOLINT(concurrency-mt-unsafe): nothing sets it
  return c10::Device(name == nullptr ? "cpu" : name);
}

}  // namespace fullbore::testing
