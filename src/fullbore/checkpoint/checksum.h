#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace fullbore {

// The CRC-32 of zlib, which every language has at hand.
uint32_t checksum(std::span<const std::byte> bytes);

inline uint32_t checksum(std::string_view text) { return checksum(std::as_bytes(std::span(text))); }

}  // namespace fullbore
