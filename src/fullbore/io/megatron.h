#pragma once

#include <cstdint>
#include <filesystem>

#include "fullbore/io/token_layout.h"

namespace fullbore {

// Reads the .idx file of a Megatron dataset, whose .bin file has `bin_bytes`.
TokenLayout open_megatron(const std::filesystem::path& index, int64_t bin_bytes);

}  // namespace fullbore
