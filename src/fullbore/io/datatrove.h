#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "fullbore/io/token_layout.h"

namespace fullbore {

// Reads the files beside a datatrove .ds file that has `contents`. Where they do not give the width of an id,
// the last two arguments do, as for parse_bare.
TokenLayout open_datatrove(const std::filesystem::path& path, std::string_view contents, int64_t vocabulary,
                           int token_bytes);

}  // namespace fullbore
