#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace fullbore {

// The most that this process has held so far: its resident set on a CPU, its tensors on a GPU.
int64_t peak_memory_bytes(c10::Device device);

}  // namespace fullbore
