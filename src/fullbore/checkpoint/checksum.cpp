#include "fullbore/checkpoint/checksum.h"

#include <array>

namespace fullbore {
namespace {

constexpr uint32_t kPolynomial = 0xedb88320;
// Bytes a round. Only the first four wait for the round before, so the others are looked up meanwhile.
constexpr size_t kRoundBytes = 16;

// kRemainders[n][byte] is the remainder of that byte followed by n zero bytes.
constexpr auto kRemainders = [] {
  std::array<std::array<uint32_t, 256>, kRoundBytes> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1) ^ ((remainder & 1) * kPolynomial);
      table[byte] = remainder;
    }
  }
  return tables;
}();

}  // namespace

uint32_t checksum(std::span<const std::byte> bytes) {
  uint32_t remainder = ~uint32_t{0};
  for (; bytes.size() >= kRoundBytes; bytes = bytes.subspan(kRoundBytes)) {
    uint32_t next = 0;
#pragma GCC unroll 16
    for (size_t after = 0; after < kRoundBytes; ++after) {
      const size_t place = kRoundBytes - 1 - after;
      const uint8_t carried = place < 4 ? remainder >> (8 * place) : 0;
      next ^= kRemainders[after][static_cast<uint8_t>(bytes[place]) ^ carried];
    }
    remainder = next;
  }
  for (const std::byte byte : bytes)
    remainder = (remainder >> 8) ^ kRemainders[0][(remainder ^ static_cast<uint8_t>(byte)) & 0xff];
  return ~remainder;
}

}  // namespace fullbore
