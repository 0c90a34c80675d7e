#pragma once

#include <cstdint>

namespace fullbore::kernels {

enum class Activation : uint8_t { Silu, Gelu, GeluTanh, Relu };

}  // namespace fullbore::kernels
