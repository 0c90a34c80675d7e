#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace fullbore {

// Where a run of integers lies in a file, and how each is stored.
struct IntegerArray {
  int64_t offset = 0;
  int64_t count = 0;
  int width = 0;
  bool is_signed = false;
  bool big_endian = false;
};

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// The array in the contents of a NumPy file, taken flat. Anything but one whole array of integers in C order
// is a UserError that names `source`.
IntegerArray parse_npy(std::string_view contents, const std::string& source);

}  // namespace fullbore
