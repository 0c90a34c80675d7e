#pragma once

#include <string>
#include <string_view>

#include "fullbore/io/integers.h"

namespace fullbore {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// The array in the contents of a NumPy file, taken flat. Anything but one whole array of integers in C order
// is a UserError that names `source`.
IntegerArray parse_npy(std::string_view contents, const std::string& source);

}  // namespace fullbore
