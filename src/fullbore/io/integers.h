#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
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

// `start` need not be aligned.
template <class Integer>
Integer load_integer(const void* start, bool big_endian = false) {
  std::array<std::byte, sizeof(Integer)> bytes;
  std::memcpy(bytes.data(), start, bytes.size());
  if (big_endian) std::ranges::reverse(bytes);
  return std::bit_cast<Integer>(bytes);
}

inline std::string_view as_letters(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace fullbore
